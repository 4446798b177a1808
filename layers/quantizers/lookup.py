"""Finds the qparams of any quantized tensor."""

import operator
from functools import reduce

import numpy as np
import tensorflow as tf

from kquant.core import Graph, QParams, ops
from kquant.layers.quantizers.activations import FakeQuantize


class QParamsLookup:
    """A tensor has its own quantizer's qparams, or those of the inputs of its carrier or concat."""

    def __init__(self, graph: Graph, quantizers: dict[str, FakeQuantize]) -> None:
        self._graph = graph
        self._quantizers = quantizers
        self._layouts: dict[str, tuple[list[FakeQuantize], np.ndarray | None]] = {}

    def scale(self, tensor: str) -> tf.Tensor:
        return self._gather(tensor, [source.scale for source in self.sources(tensor)])

    def zero_point(self, tensor: str) -> tf.Tensor:
        return self._gather(tensor, [source.zero_point.value for source in self.sources(tensor)])

    def shift(self, tensor: str) -> tf.Tensor | None:
        """See `FakeQuantize.shift`. A shifted tensor is never concatenated."""
        shift = self.sources(tensor)[0].shift
        return None if shift is None else self._gather(tensor, [tf.constant(shift)])

    def sources(self, tensor: str) -> list[FakeQuantize]:
        return self._layout(tensor)[0]

    def is_bypassed(self, tensor: str) -> tf.Tensor:
        return reduce(operator.or_, (source.is_bypassed for source in self.sources(tensor)))

    def qparams(self, tensor: str) -> QParams:
        return QParams.of(self.scale(tensor).numpy(), self.zero_point(tensor).numpy())

    def _gather(self, tensor: str, vectors: list[tf.Tensor]) -> tf.Tensor:
        joined = tf.concat(vectors, 0) if len(vectors) > 1 else tf.convert_to_tensor(vectors[0])
        index = self._layout(tensor)[1]
        return joined if index is None else tf.gather(joined, index)

    def _layout(self, tensor: str) -> tuple[list[FakeQuantize], np.ndarray | None]:
        """The quantizers behind a tensor, and each channel's place among all of theirs."""
        if tensor in self._quantizers:
            return [self._quantizers[tensor]], None
        if tensor not in self._layouts:
            self._layouts[tensor] = self._derive(tensor)
        return self._layouts[tensor]

    def _derive(self, tensor: str) -> tuple[list[FakeQuantize], np.ndarray | None]:
        node = self._graph.producer(tensor, (ops.Concat, *ops.CARRIERS))
        assert node is not None, f"{tensor} is not quantized"
        sources: list[FakeQuantize] = []
        places = []
        for part, index in map(self._layout, node.inputs):
            start, width = (sum(source.channels for source in group) for group in (sources, part))
            places.append(start + (np.arange(width) if index is None else index))
            sources += part
        index = np.resize(np.concatenate(places), self._graph.tensors[tensor].channels)
        in_order = np.array_equal(index, np.arange(sum(source.channels for source in sources)))
        return sources, None if in_order else index
