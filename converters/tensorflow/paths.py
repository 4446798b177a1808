"""One way through the integer graph: on an engine's kernels, with or without XLA's compiler."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import tensorflow as tf

from kquant.backend.compiling import traced
from kquant.converters.ir import Quantize, is_int8_linear
from kquant.converters.tensorflow import portable
from kquant.converters.tensorflow.clusters import Cluster, form_clusters, is_light
from kquant.converters.tensorflow.onednn import lowering
from kquant.converters.tensorflow.onednn.emitter import OneDnn, plain
from kquant.converters.tensorflow.xla import emitter as xla
from kquant.converters.tensorflow.xla.kernels import computed_once
from kquant.core import Graph, Node, ops
from kquant.core.cost import elements, positions
from kquant.runtime.tensorflow_names import op_name

WeightsOf = Callable[[Node], tf.Tensor | None]

_WORTH_COMPILING = 2048
"""Elements a sample, below which an XLA launch costs more than it saves."""


class Path:
    """Without both oneDNN and the compiler, int8 layers run exactly on float kernels."""

    def __init__(self, graph: Graph, engine: str, compiles: bool) -> None:
        on_xla = {n.output for n in graph.nodes if compiles and _suits_xla(graph, n, engine)}
        self._on_xla = on_xla
        if engine == "onednn":
            graph = lowering.lower(graph, lambda node: node.output in on_xla)
        if compiles:
            graph = _store_signed(graph, on_xla)
            is_whole = engine == "xla"
            graph = form_clusters(
                graph, lambda node: node.output in on_xla or is_light(graph, node, is_whole)
            )
        self.graph = graph
        self._onednn = OneDnn(graph) if engine == "onednn" else None

    def __call__(self, inputs: Sequence[tf.Tensor], weights_of: WeightsOf) -> list[tf.Tensor]:
        def run_node(node: Node, operands: list[tf.Tensor]) -> Iterator[tf.Tensor]:
            with tf.name_scope(op_name(node.name)):
                results = self._emit(node, operands, weights_of)
            for tensor, value in zip(node.outputs, results, strict=True):
                shape = tf.TensorShape(self.graph.tensors[tensor].shape)
                if isinstance(node.op, ops.FloatFallback) and not value.shape.is_subtype_of(shape):
                    value = tf.ensure_shape(value, shape)  # Kernels trust what a layer declares.
                value.set_shape(shape)
                yield value

        return list(map(plain, self.graph.run(inputs, run_node)))

    def _emit(self, node: Node, inputs: list[tf.Tensor], weights_of: WeightsOf) -> list[tf.Tensor]:
        if isinstance(node.op, Cluster):
            return self._cluster(node, inputs, weights_of)
        if self._onednn and self._onednn.is_supported(node):
            return [self._onednn.emit(node, inputs, weights_of(node))]
        return portable.emit(self.graph, node, list(map(plain, inputs)), weights_of(node))

    def _cluster(
        self, cluster: Node, inputs: list[tf.Tensor], weights_of: WeightsOf
    ) -> list[tf.Tensor]:
        graph, nodes = self.graph, cluster.op.nodes
        part = Graph(nodes, graph.tensors, cluster.inputs, cluster.outputs)
        if not self._is_worth_compiling(cluster, inputs):
            return part.run(inputs, lambda node, x: self._emit(node, x, weights_of))
        readers = Counter(tensor for node in nodes for tensor in node.inputs)

        def emit(node: Node, operands: list[tf.Tensor]) -> list[tf.Tensor]:
            if node.output in self._on_xla:
                results = [xla.emit(graph, node, operands, weights_of(node))]
            else:
                results = portable.emit(graph, node, operands, weights_of(node))
            results[0].set_shape(graph.tensors[node.output].shape)
            is_rounded = graph.tensors[node.output].qparams and not isinstance(node.op, ops.Move)
            feeds_kernel = any(r.output in self._on_xla for r in part.readers(node.output))
            if is_rounded and (feeds_kernel or readers[node.output] > 1):
                return [computed_once(*results)]
            return results

        return traced(lambda *x: part.run(x, emit), jit_compile=True)(*map(plain, inputs))

    def _is_worth_compiling(self, cluster: Node, inputs: list[tf.Tensor]) -> bool:
        first, *rest = nodes = cluster.op.nodes
        if any(node.output in self._on_xla for node in nodes):
            return True
        is_one_op = isinstance(first.op, ops.Add | ops.Multiply | ops.Move | ops.Concat)
        if not rest and (is_one_op or (self._onednn and self._onednn.is_supported(first))):
            return False
        shapes = [x.shape for x in inputs] + [self.graph.tensors[y].shape for y in cluster.outputs]
        return max(map(elements, shapes)) >= _WORTH_COMPILING


def _suits_xla(graph: Graph, node: Node, engine: str) -> bool:
    """oneDNN writes no floats. XLA does, and fuses them with what a transformer does next."""
    if engine == "xla":
        return xla.is_supported(graph, node)
    writes_floats = graph.tensors[node.output].qparams is None
    return (
        is_int8_linear(graph, node, "dense") and writes_floats and positions(graph, node.input) > 1
    )


def _store_signed(graph: Graph, on_xla: set[str]) -> Graph:
    """XLA's kernels read int8, so what is rounded only for them is written as that."""
    signed = {
        node.output: replace(graph.tensors[node.output], dtype="int8")
        for node in graph.nodes
        if graph.tensors[node.output].qparams and node.output not in graph.outputs
        if node.output in on_xla or isinstance(node.op, Quantize)
        if all(reader.output in on_xla for reader in graph.readers(node.output))
    }
    return graph.rewritten({}, signed)
