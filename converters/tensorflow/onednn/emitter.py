"""The fast path: the lowered graph on the fused int8 kernels."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf

from kquant.backend import float_ops
from kquant.backend.compiling import traced
from kquant.converters.ir import IntLinear, Quantize
from kquant.converters.tensorflow import portable
from kquant.converters.tensorflow.clusters import Cluster
from kquant.converters.tensorflow.onednn import kernels
from kquant.converters.tensorflow.onednn.lowering import ActivatedMatMul, is_matmul
from kquant.converters.tensorflow.onednn.ownership import owners
from kquant.core import QMID, Graph, Node, ops
from kquant.core.cost import elements

_QUANTIZED = {"uint8": tf.quint8, "int8": tf.qint8, "int32": tf.qint32, "float32": tf.float32}
_PLAIN = {tf.quint8: tf.uint8, tf.qint8: tf.int8, tf.qint32: tf.int32}

_WORTH_COMPILING = 2048
"""Elements a sample, below which an XLA launch costs more than it saves."""


class FusedPath:
    """Emits nodes. Tensors stay in the kernels' own dtypes until an ordinary op reads them."""

    def __init__(
        self, graph: Graph, weights_of: Callable[[Node], tf.Tensor], compiles: bool
    ) -> None:
        self.graph, self.weights_of, self.compiles = graph, weights_of, compiles
        self.owners = owners(graph)
        self.batch_of = _batch_sources(graph)

    def emit(self, node: Node, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        graph, op = self.graph, node.op
        in_int8 = graph.tensors[node.input].qparams is not None
        if isinstance(op, Cluster):
            return self._cluster(node, inputs)
        if in_int8 and isinstance(op, IntLinear):
            kernel = self._matmul if is_matmul(graph, node) else self._conv
            return [kernel(node, *inputs)]
        if in_int8:
            inputs = [_stored_as(x, graph.tensors[node.output].dtype) for x in inputs]
        # oneDNN's pools cannot pad explicitly.
        if in_int8 and isinstance(op, ops.Pool) and not op.window.pads_explicitly:
            return [kernels.pool(_quantized(inputs[0]), op)]
        return portable.emit(graph, node, [plain(x) for x in inputs], self.weights_of(node))

    def _cluster(self, cluster: Node, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        graph, nodes = self.graph, cluster.op.nodes
        if len(nodes) == 1 and _fits_quantize_op(graph, nodes[0]):
            scale = float(graph.qparams(cluster.output).scale[0])
            out_type = _QUANTIZED[graph.tensors[cluster.output].dtype]
            return [kernels.quantize(inputs[0], scale, out_type)]

        shapes = [x.shape for x in inputs] + [graph.tensors[y].shape for y in cluster.outputs]
        is_worth_it = max(map(elements, shapes)) >= _WORTH_COMPILING
        compiles = self.compiles and is_worth_it and (len(nodes) > 1 or not _is_one_op(nodes[0]))
        readers = Counter(tensor for node in nodes for tensor in node.inputs)

        def emit(node: Node, operands: list[tf.Tensor]) -> list[tf.Tensor]:
            results = portable.emit(graph, node, operands, self.weights_of(node))
            is_shared = isinstance(node.op, Quantize) and readers[node.output] > 1
            return [kernels.computed_once(*results)] if compiles and is_shared else results

        def run(*arguments: tf.Tensor) -> list[tf.Tensor]:
            return Graph(nodes, graph.tensors, cluster.inputs, cluster.outputs).run(arguments, emit)

        return (traced(run, jit_compile=True) if compiles else run)(*map(plain, inputs))

    def _factors(self, node: Node, x: tf.Tensor) -> tuple[np.ndarray, np.ndarray]:
        """The multiplier and bias in output steps, with every zero point folded in."""
        graph, y = self.graph, self.graph.tensors[node.output]
        x_zero, y_zero = (
            QMID * (dtype in (tf.int8, tf.qint8)) for dtype in (x.dtype, tf.as_dtype(y.dtype))
        )
        op = node.op
        if len(node.inputs) > 1:
            residual = graph.qparams(node.inputs[1])
            op = replace(op, bias=op.bias - residual.zero_point * residual.scale.astype(np.float64))
        return op.requantization(graph.qparams(node.input), x_zero, y.qparams, y_zero)

    def _matmul(self, node: Node, x: tf.Tensor) -> tf.Tensor:
        inputs, outputs = node.op.weights.shape[-2:]
        out_type = _QUANTIZED[self.graph.tensors[node.output].dtype]
        rows = _quantized(x if x.shape.rank == 2 else tf.reshape(x, (-1, inputs)))
        weights = _quantized(self.weights_of(node))
        activation = "relu" if node.op.relu else None
        if isinstance(node.op, ActivatedMatMul):
            activation = node.op.activation
        y = kernels.matmul(rows, weights, *self._factors(node, x), out_type, activation)
        if x.shape.rank == 2:
            return y
        leading = x.shape[:-1].as_list()
        if leading.count(None) > 1:
            return tf.reshape(y, tf.concat([tf.shape(x)[:-1], [outputs]], 0))
        return tf.reshape(y, [*(length or -1 for length in leading), outputs])

    def _conv(self, node: Node, *inputs: tf.Tensor) -> tf.Tensor:
        graph, op, x = self.graph, node.op, inputs[0]
        output = graph.tensors[node.output]
        multiplier, bias = self._factors(node, x)
        residual = None
        with tf.control_dependencies(self._shape_checks(node, op.window, x, inputs[1:])):
            if len(inputs) > 1:
                value = _stored_as(inputs[1], "uint8")
                if node not in self.owners:
                    value = tf.raw_ops.DeepCopy(x=plain(value))
                ratio = graph.qparams(node.inputs[1]).scale / graph.qparams(node.output).scale
                residual = (_quantized(value), float(np.median(ratio)))
            return kernels.conv(
                _quantized(x),
                _quantized(self.weights_of(node)),
                op.linear,
                multiplier if output.qparams else np.ones(()),
                bias,
                _QUANTIZED[output.dtype],
                op.relu,
                residual,
            )

    def _shape_checks(
        self, node: Node, window: ops.Window, x: tf.Tensor, residual: Sequence[tf.Tensor]
    ) -> list[tf.Operation]:
        """The kernel checks no shapes: it would overrun a short residual."""
        sources = {self.batch_of[tensor] for tensor in node.inputs}
        if self.graph.tensors[node.input].is_static and len(sources) == 1:
            return []
        shape = [length or tf.shape(x)[axis] for axis, length in enumerate(x.shape)]
        amounts = float_ops.padding(window, x)
        geometry = zip(amounts, window.spans, window.strides, strict=True)
        lengths = [
            (shape[axis] + before + after - span) // stride + 1
            for axis, ((before, after), span, stride) in enumerate(geometry, 1)
        ]
        expected = tf.stack([shape[0], *lengths, node.op.weights.shape[-1]])
        fits = expected > 0
        for value in residual:
            fits &= tf.equal(expected, tf.shape(value))
        message = f"The input's size does not suit layer {node.name!r}, whose output would be"
        return [
            tf.raw_ops.Assert(condition=tf.reduce_all(fits), data=[message, expected], summarize=4)
        ]


def _batch_sources(graph: Graph) -> dict[str, str]:
    """For each tensor, the earliest one that is sure to have the same batch size."""
    sources = {tensor: tensor for tensor in graph.inputs}
    for outer in graph.nodes:
        for node in outer.op.nodes if isinstance(outer.op, Cluster) else [outer]:
            inherited = {sources[tensor] for tensor in node.inputs}
            keeps = len(inherited) == 1 and not _may_change_batch(graph, node)
            sources.update({y: sources[node.input] if keeps else y for y in node.outputs})
    return sources


def _is_one_op(node: Node) -> bool:
    return isinstance(node.op, ops.Add | ops.Multiply | ops.Move | ops.Concat)


def _may_change_batch(graph: Graph, node: Node) -> bool:
    if isinstance(node.op, ops.Reshape):
        x, y = graph.tensors[node.input], graph.tensors[node.output]
        return not (x.is_static and y.is_static and elements(x.shape) == elements(y.shape))
    if isinstance(node.op, ops.Slice):
        return node.op.key[0] != slice(None)
    return isinstance(node.op, ops.FloatFallback | ops.Transpose | ops.Rearrange)


def plain(x: tf.Tensor) -> tf.Tensor:
    return tf.bitcast(x, _PLAIN[x.dtype]) if x.dtype in _PLAIN else x


def _quantized(x: tf.Tensor) -> tf.Tensor:
    return x if x.dtype in _PLAIN else tf.bitcast(x, _QUANTIZED[x.dtype.name])


def _stored_as(x: tf.Tensor, dtype: str) -> tf.Tensor:
    """The same quantized values as uint8 or int8, which differ in the top bit."""
    if _PLAIN.get(x.dtype, x.dtype) == dtype:
        return x
    return tf.bitcast(tf.bitcast(x, tf.uint8) ^ np.uint8(QMID), dtype)


def _fits_quantize_op(graph: Graph, node: Node) -> bool:
    output = graph.tensors[node.output]
    if not (isinstance(node.op, Quantize) and output.qparams and 1 <= len(output.shape) <= 5):
        return False
    return (
        output.qparams.has_one_scale
        and not portable.stored_zero_point(output.qparams, output.dtype).any()
    )
