"""Measures the simulation's noise against the float model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kquant.calibration.statistics import compiled
from kquant.data import Batch
from kquant.layers.simulation import Simulation
from kquant.numerics import sqnr


class NoiseMeter:
    """Holds a few batches and the float model's answers to them."""

    def __init__(self, simulation: Simulation, batches: Sequence[Batch]) -> None:
        self._simulation, self._batches = simulation, batches
        self._expected = _joined([self._in_float(batch) for batch in batches])
        # Masked logits are infinite on purpose.
        self._finite = [np.isfinite(y) for y in self._expected]
        self._simulate = compiled(simulation, self._simulated)

    def _in_float(self, batch: Batch) -> list[tf.Tensor]:
        found: dict[str, tf.Tensor] = {}
        scored = self._simulation.scored
        self._simulation.run_float(list(map(tf.constant, batch)), scored, found.__setitem__)
        return [found[tensor] for tensor in scored]

    def _simulated(self, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        values = self._simulation.run(inputs, keep=self._simulation.scored)
        return [values[tensor] for tensor in self._simulation.scored]

    def sqnr(self) -> float:
        """In dB, with the outputs weighted equally whatever their sizes."""
        actual = _joined([self._simulate(batch) for batch in self._batches])
        outputs = zip(self._expected, actual, self._finite, strict=True)
        noise = np.mean([10 ** (-sqnr(want[at], got[at]) / 10) for want, got, at in outputs])
        return float(-10 * np.log10(noise)) if noise else float("inf")


def _joined(results: Sequence[Sequence[Any]]) -> list[np.ndarray]:
    return [np.concatenate([np.ravel(y) for y in parts]) for parts in zip(*results, strict=True)]
