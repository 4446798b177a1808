"""The nodes that are TensorFlow functions, converted by tf2onnx and spliced in.

A conversion is slow to start, so all of them go side by side into one function. There a node
reads its neighbours directly; every other tensor is an argument or a result.
"""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx
import tensorflow as tf
import tf2onnx

from kquant import float_ops, ops
from kquant.converters.onnx.builder import OPSET, with_nested
from kquant.converters.onnx.values import Codes, Real, Writer
from kquant.errors import KQuantError, first_line
from kquant.graph import Graph, Node

_REMEDY = "Replace it with layers that ONNX has, or export to a SavedModel."


class Foreign:
    """The converted nodes, and the names by which the rest of the file reaches them."""

    def __init__(self, out: Writer, graph: Graph, prefix: str) -> None:
        self._out, self._graph = out, graph
        self.nodes = dict.fromkeys(node for node in graph.nodes if _is_foreign(graph, node))
        self.opsets: list[onnx.OperatorSetIdProto] = []
        made = [tensor for node in self.nodes for tensor in node.outputs]
        inner = {tensor for tensor in made if graph.tensors[tensor].grid is None}
        arguments = list(
            dict.fromkeys(t for node in self.nodes for t in node.inputs if t not in inner)
        )
        results = [
            tensor
            for tensor in made
            if tensor not in inner
            or tensor in graph.outputs
            or any(reader not in self.nodes for reader in graph.readers(tensor))
        ]
        self._unbound: dict[str, str] = {}
        self._results: dict[str, str] = {}
        if not self.nodes:
            return
        model = onnx.compose.add_prefix(self._convert(arguments, results), prefix)
        out.nodes.extend(model.graph.node)
        out.initializers.extend(model.graph.initializer)
        domains = {node.domain for node in with_nested(model.graph.node)} - {""}
        self.opsets = [opset for opset in model.opset_import if opset.domain in domains]
        self._unbound = {t: f"{prefix}argument{index}" for index, t in enumerate(arguments)}
        self._results = dict(zip(results, (y.name for y in model.graph.output), strict=True))

    def connect(self, node: Node, values: dict[str, Any]) -> None:
        """Feed `node` from `values`, and add those of its outputs that others read."""
        out = self._out
        for tensor in node.inputs:
            if name := self._unbound.pop(tensor, None):
                out.alias(self._argument(node, out.laid_out(values[tensor], False)), name)
        for tensor in filter(self._results.__contains__, node.outputs):
            kind = self._graph.tensors[tensor]
            y = Real(self._results[tensor], len(kind.shape))
            values[tensor] = (
                out.quantize_linear(y.name, y, values[node.input].label) if kind.grid else y
            )

    def _argument(self, node: Node, x: Codes | Real) -> str:
        return self._out.floats(x)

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
            tf.TensorSpec(kind.shape, "float32" if kind.grid else kind.dtype, f"argument{index}")
            for index, kind in enumerate(self._graph.tensors[tensor] for tensor in arguments)
        ]
        try:
            with _quiet():
                traced = tf.function(function, autograph=False)
                model, _ = tf2onnx.convert.from_function(traced, specs, opset=OPSET)
        except Exception as error:  # Each of its handlers has errors of its own.
            raise KQuantError(
                f"tf2onnx cannot convert a float layer: {first_line(error)}. "
                f"`kquant.summary` lists the float layers. {_REMEDY}"
            ) from error
        self._check(model)
        return model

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
                scope = re.search(r"layer(\d+)/", node.name)
                layer = f"Layer {list(self.nodes)[int(scope[1])].name!r}" if scope else "A layer"
                raise KQuantError(
                    f"{layer} uses the TensorFlow op {node.op_type}, which tf2onnx cannot "
                    f"convert. {_REMEDY}"
                ) from error


def _is_foreign(graph: Graph, node: Node) -> bool:
    if isinstance(node.op, ops.Move):
        return not node.op.is_reshape or graph.tensors[node.output].shape.count(None) > 1
    return isinstance(node.op, ops.Opaque)


@contextmanager
def _quiet() -> Iterator[None]:
    """tf2onnx logs what it cannot convert, with tracebacks; one error says it better."""
    logger = logging.getLogger("tf2onnx")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)
