"""Measures the simulation's noise against the float model."""

from collections.abc import Sequence

import tensorflow as tf

from kquant.backend.data import Batch
from kquant.calibration.statistics import on_batches
from kquant.core.metrics import SqnrAccumulator, mean_ratio, to_decibels
from kquant.layers.simulation import Simulation


class NoiseMeter:
    """Holds a few batches and the float model's answers to them."""

    def __init__(self, simulation: Simulation, batches: Sequence[Batch]) -> None:
        self._simulation, self._batches = simulation, batches
        self._expected = [self._in_float(batch) for batch in batches]
        self._simulate = on_batches(simulation, self._simulated, is_reused=len(batches) > 1)

    def _in_float(self, batch: Batch) -> dict[str, tf.Tensor]:
        found: dict[str, tf.Tensor] = {}
        scored = self._simulation.scored
        self._simulation.trace.run(list(map(tf.constant, batch)), scored, found.__setitem__)
        return found

    def _simulated(self, inputs: list[tf.Tensor]) -> dict[str, tf.Tensor]:
        scored = self._simulation.scored
        return dict(zip(scored, self._simulation.predict(inputs, scored), strict=True))

    def sqnr(self) -> float:
        """In dB, with the outputs weighted equally whatever their sizes."""
        accumulators = {tensor: SqnrAccumulator() for tensor in self._simulation.scored}
        for batch, expected in zip(self._batches, self._expected, strict=True):
            for tensor, actual in self._simulate(batch).items():
                accumulators[tensor].add(expected[tensor], actual)
        return to_decibels(mean_ratio(accumulators.values()))
