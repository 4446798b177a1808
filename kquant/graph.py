"""A dataflow graph. The traced model and the integer graph are both one of these."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from kquant.numerics import Grid

Shape = tuple[int | None, ...]


@dataclass(frozen=True)
class Tensor:
    """A value's type.

    Attributes:
        grid: Set when the tensor holds uint8 codes.
        observed: A grid that would fit this float tensor, for runtimes that want it in int8.
        usual_shape: For an input of unknown size, the size that calibration or training saw.
    """

    shape: Shape
    dtype: str = "float32"
    grid: Grid | None = None
    observed: Grid | None = None
    usual_shape: Shape | None = None

    @property
    def channels(self) -> int:
        """The length of a per-channel vector; 1 where the last axis is unknown."""
        return (self.shape[-1] or 1) if self.shape else 1

    @property
    def is_static(self) -> bool:
        """Whether only the batch size is unknown."""
        return None not in self.shape[1:]


@dataclass(frozen=True, eq=False)
class Node:
    """One operation. `name` is for people and need not be unique; tensor ids are."""

    name: str
    op: Any
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    @property
    def input(self) -> str:
        return self.inputs[0]

    @property
    def output(self) -> str:
        return self.outputs[0]


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in an order that they can run in. A rewrite returns a new graph."""

    nodes: tuple[Node, ...]
    tensors: Mapping[str, Tensor]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    @cached_property
    def _producers(self) -> dict[str, Node]:
        return {tensor: node for node in self.nodes for tensor in node.outputs}

    @cached_property
    def _readers(self) -> dict[str, list[Node]]:
        readers = defaultdict(list)
        for node in self.nodes:
            for tensor in node.inputs:
                readers[tensor].append(node)
        return readers

    def producer(self, tensor: str, kind: type | tuple[type, ...] = object) -> Node | None:
        """The node that writes `tensor`, if there is one and its op is a `kind`."""
        node = self._producers.get(tensor)
        return node if node and isinstance(node.op, kind) else None

    def readers(self, tensor: str) -> Sequence[Node]:
        """The nodes that read `tensor`, once for each time that they do."""
        return self._readers.get(tensor, ())

    def sole_reader(self, tensor: str, kind: type | tuple[type, ...] = object) -> Node | None:
        """The one node that needs `tensor`, if nothing else does and its op is a `kind`."""
        readers = self.readers(tensor)
        if len(readers) == 1 and tensor not in self.outputs and isinstance(readers[0].op, kind):
            return readers[0]
        return None

    def grid(self, tensor: str) -> Grid:
        """The grid of a tensor that is known to hold codes."""
        grid = self.tensors[tensor].grid
        assert grid is not None, f"{tensor} is a float tensor"
        return grid

    def rewritten(
        self,
        replacements: Mapping[Node, Iterable[Node]],
        tensors: Mapping[str, Tensor] | None = None,
    ) -> "Graph":
        """Swap nodes in place, add or retype `tensors`, and drop what no output needs."""
        nodes = [new for old in self.nodes for new in replacements.get(old, (old,))]
        needed, kept = set(self.outputs), []
        for node in reversed(nodes):
            if needed.intersection(node.outputs):
                needed.update(node.inputs)
                kept.append(node)
        return replace(
            self, nodes=tuple(reversed(kept)), tensors={**self.tensors, **(tensors or {})}
        )
