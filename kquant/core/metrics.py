"""Signal-to-quantization-noise ratios, of arrays or of streams of batches."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np


def where_finite(exact: np.ndarray, approximate: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both at the places where `exact` is finite, so a NaN in `approximate` alone still counts.

    Masked logits are infinite on purpose, and made-up inputs may be outside a logarithm's domain.
    """
    finite = np.isfinite(exact)
    return (exact, approximate) if finite.all() else (exact[finite], approximate[finite])


class SqnrAccumulator:
    """Running sums of the power of a signal and of its error."""

    def __init__(self) -> None:
        self._signal = self._noise = 0.0
        self.is_text = False

    def add(self, exact: Any, approximate: Any) -> None:
        if np.asarray(exact).dtype == object:  # Such as a key that the model hands through.
            self.is_text = True
            return
        exact, approximate = where_finite(
            np.asarray(exact, np.float32), np.asarray(approximate, np.float32)
        )
        self._signal += float(np.square(exact).sum(dtype=np.float64))
        self._noise += float(np.square(exact - approximate).sum(dtype=np.float64))

    @property
    def ratio(self) -> float:
        """Noise over signal, kept finite, so that a dead layer or a NaN ranks as the worst."""
        ratio = self._noise / max(self._signal, 1e-30)
        return min(ratio, 1e30) if not math.isnan(ratio) else 1e30


def mean_ratio(accumulators: Iterable[SqnrAccumulator]) -> float:
    """Tensors weigh equally, whatever their sizes."""
    ratios = [accumulator.ratio for accumulator in accumulators if not accumulator.is_text]
    return sum(ratios) / max(len(ratios), 1)


def to_decibels(ratio: float) -> float:
    """The SQNR for a ratio of noise to signal; infinite where there is no noise."""
    return -10 * math.log10(ratio) if ratio else math.inf


def sqnr(exact: Any, approximate: Any) -> float:
    """Signal-to-quantization-noise ratio in dB."""
    accumulator = SqnrAccumulator()
    accumulator.add(exact, approximate)
    return to_decibels(accumulator.ratio)
