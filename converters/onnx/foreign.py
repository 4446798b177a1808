"""The nodes that are TensorFlow functions, converted by tf2onnx and spliced in.

A conversion is slow to start, so all of them go side by side into one function. There a node
reads its neighbours directly; every other tensor is an argument or a result.
"""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
import tensorflow as tf
import tf2onnx
from onnx import helper, numpy_helper

from kquant import float_ops, ops
from kquant.converters.onnx.builder import OPSET, with_nested
from kquant.converters.onnx.values import Codes, Real, Writer
from kquant.errors import KQuantError, first_line
from kquant.graph import Graph, Node

_KERNELS = ("Conv", "ConvTranspose", "Gemm", "MatMul")

_REMEDY = "Replace it with layers that ONNX has, or export to a SavedModel."


class Foreign:
    """The converted nodes, and the names by which the rest of the file reaches them."""

    def __init__(self, out: Writer, graph: Graph, prefix: str) -> None:
        self._out, self._graph = out, graph
        self.nodes = dict.fromkeys(node for node in graph.nodes if _is_foreign(graph, node))
        self.opsets: list[onnx.OperatorSetIdProto] = []
        made = [tensor for node in self.nodes for tensor in node.outputs]
        inner = set(made)
        arguments = list(
            dict.fromkeys(t for node in self.nodes for t in node.inputs if t not in inner)
        )
        results = [
            tensor
            for tensor in made
            if tensor in graph.outputs or any(r not in self.nodes for r in graph.readers(tensor))
        ]
        self._unbound: dict[str, str] = {}
        self._results: dict[str, str] = {}
        self._with_kernels: set[Node | None] = set()
        if not self.nodes:
            return
        model = onnx.compose.add_prefix(self._convert(arguments, results), prefix)
        for converted in model.graph.node:
            if converted.op_type == "Shape":
                self._add_shape(converted)
            else:
                out.nodes.append(converted)
        out.initializers.extend(model.graph.initializer)
        self._with_kernels = {self._origin(n) for n in model.graph.node if n.op_type in _KERNELS}
        domains = {node.domain for node in with_nested(model.graph.node)} - {""}
        self.opsets = [opset for opset in model.opset_import if opset.domain in domains]
        self._unbound = {t: f"{prefix}argument{index}:0" for index, t in enumerate(arguments)}
        self._results = dict(zip(results, (y.name for y in model.graph.output), strict=True))

    def connect(self, node: Node, values: dict[str, Any]) -> None:
        """Feed `node` from `values`, and add its outputs to them."""
        for tensor in node.inputs:
            if name := self._unbound.pop(tensor, None):
                self._out.alias(self._argument(node, values[tensor]), name)
        for tensor in node.outputs:
            kind, name = self._graph.tensors[tensor], self._results.get(tensor, "")
            rank = len(kind.shape)
            values[tensor] = (
                Codes(name, rank, False, values[node.input].label)
                if kind.grid
                else Real(name, rank)
            )

    def _add_shape(self, node: onnx.NodeProto) -> None:
        """Behind a Max that changes nothing, so that OpenVINO cannot trace a length to its source.

        It would read the length off an int8 conv, which then adds its first bias to all channels.
        """
        options = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        lengths = self._out.add("Shape", node.input[0], **options)
        self._out.alias(self._out.add("Max", lengths, self._out.indices(0)), node.output[0])

    def _argument(self, node: Node, x: Any) -> str:
        x = self._out.laid_out(x, False)
        if isinstance(x, Codes):
            return x.name
        may_have_kernel = self._with_kernels & {node, None}  # A fused node loses its origin.
        return self._out.fenced(x) if may_have_kernel else self._out.settled(x)

    def _convert(self, arguments: Sequence[str], results: Sequence[str]) -> onnx.ModelProto:
        def function(*inputs: tf.Tensor) -> list[tf.Tensor]:
            fed = dict(zip(arguments, inputs, strict=True))
            made: dict[str, tf.Tensor] = {}
            for index, node in enumerate(self.nodes):
                with tf.name_scope(f"layer{index}"):
                    values = [fed[t] if t in fed else made[t] for t in node.inputs]
                    made.update(zip(node.outputs, float_ops.evaluate(node.op, values), strict=True))
            return [made[tensor] for tensor in results]

        specs = [
            tf.TensorSpec(kind.shape, kind.dtype, f"argument{index}")
            for index, kind in enumerate(self._graph.tensors[tensor] for tensor in arguments)
        ]
        try:
            with _quiet():
                model = _to_onnx(function, specs)
        except Exception as error:  # Each of its handlers has errors of its own.
            raise KQuantError(
                f"tf2onnx cannot convert a float layer: {first_line(error)}. "
                f"`kquant.summary` lists the float layers. {_REMEDY}"
            ) from error
        self._check(model)
        _mend_resizes(model.graph)
        return model

    def _origin(self, converted: onnx.NodeProto) -> Node | None:
        scope = re.search(r"layer(\d+)/", converted.name)
        return list(self.nodes)[int(scope[1])] if scope else None

    def _check(self, model: onnx.ModelProto) -> None:
        """tf2onnx leaves an op that it cannot convert as it found it."""
        context = onnx.checker.C.CheckerContext()
        context.ir_version = model.ir_version
        context.opset_imports = {opset.domain: opset.version for opset in model.opset_import}
        for node in with_nested(model.graph.node):
            if any(attribute.HasField("g") for attribute in node.attribute):
                continue
            try:
                onnx.checker.check_node(node, context)
            except onnx.checker.ValidationError as error:
                origin = self._origin(node)
                layer = f"Layer {origin.name!r}" if origin else "A layer"
                raise KQuantError(
                    f"{layer} uses the TensorFlow op {node.op_type}, which tf2onnx cannot "
                    f"convert. {_REMEDY}"
                ) from error


def _to_onnx(function: Callable[..., Any], specs: Sequence[tf.TensorSpec]) -> onnx.ModelProto:
    traced = tf.function(function, autograph=False).get_concrete_function(*specs)
    inputs = [x.name for x in traced.inputs[: len(specs)]]
    outputs = [y.name for y in traced.outputs]
    frozen = tf2onnx.tf_loader.from_function(traced, inputs, outputs)
    # Keras compiles some layers, such as grouped convs, and a compiled call is never inlined.
    for holder in (*frozen.node, *frozen.library.function):
        for key in ("_XlaMustCompile", "_noinline"):
            holder.attr.pop(key, None)
    return tf2onnx.convert.from_graph_def(
        frozen, input_names=inputs, output_names=outputs, opset=OPSET
    )[0]


def _mend_resizes(graph: onnx.GraphProto) -> None:
    """tf2onnx gives a fixed size as a ratio, and `floor(length * ratio)` can fall one short."""
    ratios = {name for node in graph.node if node.op_type == "Resize" for name in node.input[2:3]}
    for tensor in (tensor for tensor in graph.initializer if tensor.name in ratios):
        ratio = numpy_helper.to_array(tensor)
        ratio = np.where(ratio * 1024 % 1 == 0, ratio, np.nextafter(ratio, np.float32("inf")))
        tensor.CopyFrom(numpy_helper.from_array(ratio, tensor.name))


def _is_foreign(graph: Graph, node: Node) -> bool:
    if isinstance(node.op, ops.Move):
        return not node.op.is_reshape or graph.tensors[node.output].shape.count(None) > 1
    return isinstance(node.op, ops.Opaque)


@contextmanager
def _quiet() -> Iterator[None]:
    """tf2onnx logs tracebacks where one error says it better, and calls deprecated functions."""
    levels = {logger: logger.level for logger in (logging.getLogger("tf2onnx"), tf.get_logger())}
    for logger in levels:
        logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
