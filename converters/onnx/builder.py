"""Collects ONNX nodes and initializers under names that do not collide."""

from collections.abc import Iterable, Iterator, Sequence
from graphlib import TopologicalSorter
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

OPSET = 18
"""The newest that tf2onnx writes."""

IR_VERSION = 8
"""The oldest for that opset, so that old runtimes open the file."""


class Builder:
    """Asking twice for the same node or scalar gives the same tensor.

    Attributes:
        layer: Goes into the names of new nodes, so that a profile reads like the Keras model.
    """

    def __init__(self, reserved: Iterable[str]) -> None:
        self.layer = ""
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self._taken = set(reserved)
        self._known: dict[tuple[Any, ...], str] = {}

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        key = (op, inputs, repr(attributes))
        if key not in self._known:
            name = self._known[key] = self._name(op)
            self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return self._known[key]

    def constant(self, value: ArrayLike, dtype: DTypeLike = np.float32) -> str:
        array = np.asarray(value, dtype)
        if array.ndim:
            return self._initializer(array)
        key = (array.dtype, array.tobytes())
        if key not in self._known:
            self._known[key] = self._initializer(array)
        return self._known[key]

    def indices(self, values: ArrayLike) -> str:
        return self.constant(values, np.int64)

    def cast(self, name: str, dtype: DTypeLike) -> str:
        return self.add("Cast", name, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def alias(self, source: str, name: str) -> None:
        """Give `source` a name that was settled elsewhere."""
        self.nodes.append(helper.make_node("Identity", [source], [name], self._name("Identity")))

    def graph(
        self, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[onnx.ValueInfoProto]
    ) -> onnx.GraphProto:
        """What the outputs need, in an order that it can run in."""
        producers = {name: i for i, node in enumerate(self.nodes) for name in node.output if name}
        order = TopologicalSorter(
            {
                index: [producers[name] for name in _reads(node) if name in producers]
                for index, node in enumerate(self.nodes)
            }
        ).static_order()
        needed, kept = {output.name for output in outputs}, []
        for node in (self.nodes[index] for index in reversed(list(order))):
            if needed.intersection(node.output):
                needed.update(filter(None, _reads(node)))
                kept.append(node)
        initializers = [tensor for tensor in self.initializers if tensor.name in needed]
        return helper.make_graph(kept[::-1], "kquant", inputs, outputs, initializers)

    def _initializer(self, array: np.ndarray) -> str:
        name = self._name(array.dtype.name)
        self.initializers.append(numpy_helper.from_array(array, name))
        return name

    def _name(self, kind: str) -> str:
        name = f"{self.layer}/{kind}_{len(self._taken)}"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name


def with_nested(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """`nodes`, and those in the bodies of their loops and branches."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from with_nested(attribute.g.node)


def _reads(node: onnx.NodeProto) -> list[str]:
    return [name for inner in with_nested([node]) for name in inner.input]
