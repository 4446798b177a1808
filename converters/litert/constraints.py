"""Looks ahead, so that each result is rounded once, with qparams that its consumers can use."""

import math

import numpy as np

from kquant.converters import fitting
from kquant.converters.fitting import DeclaredQParams
from kquant.converters.ir import Dequantize, IntLinear, Quantize
from kquant.converters.litert import elementwise
from kquant.core import Graph, Node, QParams, Range, ops

_HEADROOM, _WIDE_HEADROOM, _MANY = 1.25, 2.0, 64
"""The simulation never clips a float result, so its range reaches past what calibration saw;
and further where a sample has only a few values, since calibration then saw little."""

_UNLIKE = 16.0
"""Channels whose scales differ by this factor measure different things, and share no range."""


class ConsumerConstraints:
    """What the consumers of each tensor need of its qparams.

    Attributes:
        feed_int8: The float tensors that are quantized, at once or after elementwise ops.
    """

    def __init__(self, graph: Graph, integer_io: bool) -> None:
        self._graph, self.integer_io = graph, integer_io
        self.feed_int8 = set(graph.outputs if integer_io else ())
        self._joins: dict[str, DeclaredQParams] = {}
        last = set(self.feed_int8)
        for node in reversed(graph.nodes):
            has_weights = isinstance(node.op, IntLinear) or getattr(node.op, "has_weights", False)
            if node.output in last and not has_weights:  # See `integer_outputs`.
                last.update(node.inputs)
                self.feed_int8.update(node.inputs)
            goes_on = self.keeps_qparams(node) or isinstance(
                node.op, (*ops.ELEMENTWISE, ops.Move, ops.Pad, ops.Pool, ops.Concat)
            )
            if isinstance(node.op, Quantize) or (goes_on and node.output in self.feed_int8):
                self.feed_int8.update(x for x in node.inputs if not graph.tensors[x].is_exact)
            qparams, join = graph.tensors[node.output].qparams, self._joins.get(node.output)
            if qparams and isinstance(node.op, ops.Concat):
                join = self._joins[node.output] = self.declared(node.output, qparams)
            if join and isinstance(node.op, ops.Concat | ops.Pool | ops.Move):
                self._joins.update(dict.fromkeys(node.inputs, join))

    def keeps_qparams(self, node: Node) -> bool:
        """Whether a float fallback runs on int8. XNNPACK is quicker at these in float."""
        return self.integer_io and getattr(node.op, "kind", None) == "spatial"

    def declared(self, tensor: str, qparams: QParams) -> DeclaredQParams:
        """The parts of a concat must all declare the same qparams."""
        own, join = DeclaredQParams.of(qparams), self._joins.get(tensor)
        readers = self._graph.readers(tensor)
        if join and (join.zero_point == own.zero_point or not any(map(_pads, readers))):
            return join
        return own

    def qparams(self, tensor: str) -> QParams | None:
        """The best qparams to write `tensor` with; None if nothing is known about its range."""
        graph, known = self._graph, self._graph.tensors[tensor]
        if known.is_exact:
            return None
        if quantize := graph.sole_reader(tensor, Quantize):
            return self.qparams(quantize.output)
        forms = [tensor, *(n.output for n in graph.readers(tensor) if isinstance(n.op, Dequantize))]
        readers = [n for t in forms for n in graph.readers(t) if not isinstance(n.op, Dequantize)]
        is_output = any(form in graph.outputs for form in forms)
        qparams = known.qparams or self._observed(tensor)
        if len(readers) == 1 and not is_output and isinstance(readers[0].op, ops.Activation):
            (reader,) = readers
            if graph.tensors[reader.output].is_exact:
                return qparams
            if reader.op.is_clip:
                qparams = self.qparams(reader.output) or qparams
            if qparams and (reader.op.is_clip or reader.output in self.feed_int8):
                return elementwise.input_qparams(reader.op, qparams) or qparams
        if qparams and self.integer_io and is_output and not readers:
            return fitting.covering(qparams.limits())
        is_elementwise = all(
            isinstance(n.op, ops.ELEMENTWISE) and not graph.tensors[n.output].is_exact
            for n in readers
        )
        if qparams and is_elementwise and any(isinstance(n.op, ops.Multiply) for n in readers):
            return (
                qparams
                if fitting.has_one_zero_point(qparams)
                else fitting.with_one_zero_point(qparams.limits())
            )
        return qparams

    def pre_add_range(self, node: Node) -> Range:
        """The range of a conv's result before its residual is added."""
        qparams, lengths = node.op.pre_add, self._graph.tensors[node.output].shape[1:]
        assert qparams is not None, "a fused add comes with a range for the conv's side"
        is_few = math.prod(length or _MANY for length in lengths) < _MANY
        return fitting.widened(qparams, _HEADROOM if is_few else 1).limits()

    def input_range(self, tensor: str) -> Range | None:
        """The range of a model's input, from the first qparams behind its rescaling and moves."""
        if qparams := self._graph.tensors[tensor].observed:
            return qparams.limits()
        for reader in self._graph.readers(tensor):
            op, channels = reader.op, self._graph.tensors[tensor].channels
            if isinstance(op, Quantize):
                return self._graph.qparams(reader.output).limits()
            is_affine = isinstance(op, ops.Affine) and np.all(op.scale != 0)
            keeps_values = isinstance(op, ops.Move | ops.Pad | ops.Pool | ops.Concat)
            if (is_affine or keeps_values) and (span := self.input_range(reader.output)):
                ends = (np.array(span) - op.offset) / op.scale if is_affine else np.array(span)
                return np.full(channels, ends.min()), np.full(channels, ends.max())
        return None

    def _is_cheap_in_float(self, tensor: str) -> bool:
        """A dense layer can write floats at no cost, which spares a rounding before float layers
        and before gelu, whose int8 table needs one scale for all channels."""
        producer, reader = (
            self._graph.producer(tensor, IntLinear),
            self._graph.sole_reader(tensor, ops.Activation),
        )
        is_gelu = reader is not None and reader.op.name.startswith("gelu")
        is_dense = producer is not None and producer.op.linear.kind == "dense"
        return is_dense and not self.integer_io and (is_gelu or tensor not in self.feed_int8)

    def _observed(self, tensor: str) -> QParams | None:
        known = self._graph.tensors[tensor]
        if known.observed is None:
            return None
        if self._is_cheap_in_float(tensor):
            return None
        for reader in self._graph.readers(tensor):
            if isinstance(reader.op, Quantize):
                return self._graph.qparams(reader.output)
        qparams, is_vector = known.observed, all(length == 1 for length in known.shape[1:-1])
        if not is_vector and tensor in self.feed_int8:
            return qparams
        is_few = is_vector and known.channels < _MANY
        qparams = fitting.widened(qparams, _WIDE_HEADROOM if is_few else _HEADROOM)
        shared = fitting.covering(qparams.limits())
        # A sample gives a logit or a gate one value, which says little about its own range.
        is_alike = shared.scale[0] <= (_UNLIKE if is_vector else _HEADROOM) * qparams.scale.min()
        return shared if is_alike else qparams


def _pads(node: Node) -> bool:
    return isinstance(node.op, ops.Pad) or (isinstance(node.op, IntLinear) and node.op.linear.pads)
