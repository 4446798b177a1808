"""Looks ahead, so that each result is rounded once, onto the grid that its readers can use."""

import math

import numpy as np

from kquant import ops
from kquant.converters.ir import Dequantize, IntLinear, Quantize
from kquant.converters.litert import elementwise, grids
from kquant.converters.litert.flatbuffer import Label
from kquant.graph import Graph, Node
from kquant.numerics import Grid

ELEMENTWISE = (ops.Activation, ops.Affine, ops.Add, ops.Multiply, ops.GlobalMean)

_HEADROOM, _WIDE_HEADROOM, _MANY = 1.25, 2.0, 64
"""The simulation never clips a float result, so its codes reach past what calibration saw;
and further where a sample has only a few values, since calibration then saw little."""

_UNLIKE = 16.0
"""Channels whose steps differ by this factor measure different things, and share no range."""


class Wishes:
    """What the readers of each tensor would like.

    Attributes:
        feed_codes: The float tensors that are quantized, at once or after elementwise ops.
    """

    def __init__(self, graph: Graph, integer_io: bool) -> None:
        self._graph, self.integer_io = graph, integer_io
        self.feed_codes = set(graph.outputs if integer_io else ())
        self._joins: dict[str, Label] = {}
        for node in reversed(graph.nodes):
            goes_on = isinstance(node.op, (*ELEMENTWISE, ops.Move, ops.Pad, ops.Pool, ops.Concat))
            if isinstance(node.op, Quantize) or (goes_on and node.output in self.feed_codes):
                self.feed_codes.update(node.inputs)
            grid, join = graph.tensors[node.output].grid, self._joins.get(node.output)
            if grid and isinstance(node.op, ops.Concat):
                join = self._joins[node.output] = self.label(node.output, grid)
            if join and isinstance(node.op, ops.Concat | ops.Pool | ops.Move):
                self._joins.update(dict.fromkeys(node.inputs, join))

    def label(self, tensor: str, grid: Grid) -> Label:
        """The parts of a concat must all have its label."""
        own, join = grids.label_of(grid), self._joins.get(tensor)
        readers = self._graph.readers(tensor)
        if join and (join.zero_point == own.zero_point or not any(map(_pads, readers))):
            return join
        return own

    def grid(self, tensor: str) -> Grid | None:
        """The best grid to write `tensor` on; None if nothing is known about its range."""
        graph, known = self._graph, self._graph.tensors[tensor]
        if quantize := graph.sole_reader(tensor, Quantize):
            return self.grid(quantize.output)
        forms = [tensor, *(n.output for n in graph.readers(tensor) if isinstance(n.op, Dequantize))]
        readers = [n for t in forms for n in graph.readers(t) if not isinstance(n.op, Dequantize)]
        is_output = any(form in graph.outputs for form in forms)
        grid = known.grid or self._observed(tensor)
        if len(readers) == 1 and not is_output and isinstance(readers[0].op, ops.Activation):
            (reader,) = readers
            if reader.op.is_clip:
                grid = self.grid(reader.output) or grid
            if grid and (reader.op.is_clip or reader.output in self.feed_codes):
                return elementwise.input_grid(reader.op, grid) or grid
        if grid and self.integer_io and is_output and not readers:
            return grids.covering(grids.reach(grid))
        is_elementwise = all(isinstance(n.op, ELEMENTWISE) for n in readers)
        if grid and is_elementwise and any(isinstance(n.op, ops.Multiply) for n in readers):
            return grid if grids.is_centred(grid) else grids.centred(grids.reach(grid))
        return grid

    def partial_range(self, node: Node) -> grids.Range:
        """The range of a conv's result before its summand is added."""
        grid, lengths = node.op.partial, self._graph.tensors[node.output].shape[1:]
        assert grid is not None, "a fused add comes with a range for the conv's side"
        is_few = math.prod(length or _MANY for length in lengths) < _MANY
        return grids.reach(grids.widened(grid, _HEADROOM) if is_few else grid)

    def input_range(self, tensor: str) -> grids.Range | None:
        """The range of a model's input, from the first grid behind its rescaling and moves."""
        if grid := self._graph.tensors[tensor].observed:
            return grids.reach(grid)
        for reader in self._graph.readers(tensor):
            op, channels = reader.op, self._graph.tensors[tensor].channels
            if isinstance(op, Quantize):
                return grids.reach(self._graph.grid(reader.output))
            is_affine = isinstance(op, ops.Affine) and np.all(op.scale != 0)
            keeps_values = isinstance(op, ops.Move | ops.Pad | ops.Pool | ops.Concat)
            if (is_affine or keeps_values) and (span := self.input_range(reader.output)):
                ends = (np.array(span) - op.offset) / op.scale if is_affine else np.array(span)
                return np.full(channels, ends.min()), np.full(channels, ends.max())
        return None

    def _observed(self, tensor: str) -> Grid | None:
        known = self._graph.tensors[tensor]
        if known.observed is None:
            return None
        for reader in self._graph.readers(tensor):
            if isinstance(reader.op, Quantize):
                return self._graph.grid(reader.output)
        grid, is_vector = known.observed, all(length == 1 for length in known.shape[1:-1])
        if not is_vector and tensor in self.feed_codes:
            return grid
        is_few = is_vector and known.channels < _MANY
        grid = grids.widened(grid, _WIDE_HEADROOM if is_few else _HEADROOM)
        shared = grids.covering(grids.reach(grid))
        # A sample gives a logit or a gate one value, which says little about its own range.
        is_alike = shared.scale[0] <= (_UNLIKE if is_vector else _HEADROOM) * grid.scale.min()
        return shared if is_alike else grid


def _pads(node: Node) -> bool:
    return isinstance(node.op, ops.Pad) or (isinstance(node.op, IntLinear) and node.op.linear.pads)
