"""One pass of the float model over each batch gathers all that calibration needs."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from kquant.backend.data import Batch
from kquant.calibration.hessian import Hessian, sample_patches
from kquant.calibration.histogram import Histogram
from kquant.core import Graph, KQuantError, QuantizerSpec
from kquant.core.cost import elements, positions
from kquant.layers.group import QuantizedGroup
from kquant.layers.quantizers import ranges
from kquant.layers.simulation import Simulation

_BATCH_ELEMENTS = 1 << 23
"""The most elements in a batch's largest tensor."""

_HISTOGRAM_VALUES = 1 << 17
_PATCHES = 1024
"""Sampled from each batch, for each tensor and each kernel."""


def batch_size(graph: Graph) -> int:
    largest = max(elements(tensor.shape) for tensor in graph.tensors.values())
    return min(1 << max((_BATCH_ELEMENTS // largest).bit_length() - 1, 0), 32)


def on_batches(
    simulation: Simulation, function: Callable[..., Any], is_reused: bool = True
) -> Callable[[Batch], Any]:
    """`function` of a NumPy batch. Tracing takes as long as several calls, so only reuse pays."""
    if is_reused:
        types = [simulation.graph.tensors[tensor] for tensor in simulation.graph.inputs]
        signature = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in types]
        function = tf.function(function, autograph=False).get_concrete_function(signature)
    return lambda batch: function([tf.constant(array) for array in batch])


def _may_clip(simulation: Simulation, spec: QuantizerSpec) -> bool:
    calibrator = simulation.config.calibrator
    if calibrator == "auto" and positions(simulation.graph, spec.tensor) == 1:
        return False  # One value a channel and sample says too little about the tail.
    # Other runtimes round a conv's result before its residual is added.
    return calibrator != "minmax" and (spec.role != "observed" or spec.follows is not None)


class Statistics:
    """Memory does not grow with the data.

    Attributes:
        ranges: The exact lows and highs of each quantizer, by tensor.
        histograms: Of the quantizers that a calibrator may clip.
        sensitivities: See `kquant.calibration.sensitivity`; filled in by the search.
        hessians: Of each group's input, if rounding or bias correction will use them.
    """

    def __init__(self, simulation: Simulation) -> None:
        self._simulation, config = simulation, simulation.config
        self._quantizers = {t: q for t, q in simulation.quantizers.items() if not q.spec.pixels}
        self.ranges: dict[str, np.ndarray] = {}
        self.sensitivities: dict[str, np.ndarray] = {}
        self.histograms = {
            tensor: Histogram(quantizer.channels)
            for tensor, quantizer in self._quantizers.items()
            if _may_clip(simulation, quantizer.spec)
        }
        self.hessians: dict[QuantizedGroup, Hessian] = {
            group: Hessian(group.linear.op)
            for group in simulation.groups
            if (config.compensated_rounding or config.bias_correction)
            and group.linear.op.kind in ("conv", "depthwise", "dense")
        }
        self._batches = tf.Variable(0)
        self._measure = on_batches(simulation, self._measured)
        for watch in simulation.input_ranges:
            watch.seen_shape.assign(np.zeros(watch.seen_shape.shape))

    def observe(self, batch: Batch) -> None:
        extremes, samples = self._measure(batch)
        for watch, x in zip(self._simulation.input_ranges, batch, strict=True):
            watch.note(tf.constant(x))
        for tensor, quantizer in self._quantizers.items():
            seen = extremes[tensor].numpy()
            if not np.isfinite(seen).all():
                layer = quantizer.name.removesuffix("_quantizer")
                raise KQuantError(
                    f"The float model gives NaN or infinity at {layer!r}. "
                    "Check its weights, and that the data is preprocessed as in training."
                )
            old = self.ranges.get(tensor, seen)
            self.ranges[tensor] = np.stack(
                [np.minimum(old[0], seen[0]), np.maximum(old[1], seen[1])]
            )
        for tensor, histogram in self.histograms.items():
            histogram.add(samples[tensor].numpy()[:, 0])

    def _measured(self, inputs: list[tf.Tensor]) -> tuple[dict[str, tf.Tensor], ...]:
        extremes, samples = {}, {}
        seed = self._batches.assign_add(1)
        readers = defaultdict(list)
        for group, hessian in self.hessians.items():
            readers[group.inputs[0]].append(hessian)

        def watch(tensor: str, x: tf.Tensor) -> None:
            if quantizer := self._quantizers.get(tensor):
                extremes[tensor] = ranges.extremes(x, quantizer.channels)
                if tensor in self.histograms:
                    rows = max(_HISTOGRAM_VALUES // quantizer.channels, 256)
                    samples[tensor] = sample_patches(x, None, rows, seed)
            for hessian in readers.get(tensor, ()):
                hessian.add(x, _PATCHES, seed)

        self._simulation.trace.run(inputs, {*self._quantizers, *readers}, watch)
        return extremes, samples
