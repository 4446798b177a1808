"""Quantization parameters ("qparams"): a scale and a zero point for each channel.

    real = scale * (qvalue - zero_point),   0 <= qvalue <= 255

Channels are the last axis. Runtimes take one scale and zero point for a tensor, so the rest is
folded into the weights and biases of its neighbours.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

QMAX = 255
QMID = 128

Range = tuple[np.ndarray, np.ndarray]
"""Each channel's lowest and highest value."""


@dataclass(frozen=True, eq=False)
class QParams:
    """Two float32 vectors, with an entry for each channel."""

    scale: np.ndarray
    zero_point: np.ndarray

    @staticmethod
    def of(scale: ArrayLike, zero_point: ArrayLike) -> "QParams":
        """Broadcast scalars or vectors to one length."""
        scales, zero_points = np.broadcast_arrays(np.atleast_1d(scale), zero_point)
        return QParams(scales.astype(np.float32), zero_points.astype(np.float32))

    @property
    def has_one_scale(self) -> bool:
        return bool(np.all(self.scale == self.scale[0]))

    @property
    def has_one_zero_point(self) -> bool:
        return bool(np.all(self.zero_point == self.zero_point[0]))

    def has_zero_point(self, qvalue: int) -> bool:
        return bool(np.all(self.zero_point == qvalue))

    def channels(self, index: slice | np.ndarray) -> "QParams":
        return QParams(self.scale[index], self.zero_point[index])

    def tiled(self, times: int) -> "QParams":
        return QParams(np.tile(self.scale, times), np.tile(self.zero_point, times))

    def limits(self, low: float = -np.inf, high: float = np.inf) -> Range:
        """The range that can be represented, cut to `low` and `high`."""
        scale = self.scale.astype(np.float64)
        ends = -self.zero_point * scale, (QMAX - self.zero_point) * scale
        return np.clip(ends[0], low, high), np.clip(ends[1], low, high)

    def quantize(self, real: np.ndarray) -> np.ndarray:
        """Round to the nearest qvalue, ties to even, and saturate."""
        return np.clip(np.rint(real / self.scale) + self.zero_point, 0, QMAX).astype(np.uint8)

    def dequantize(self, qvalues: np.ndarray) -> np.ndarray:
        return (qvalues.astype(np.float32) - self.zero_point) * self.scale


def largest_weight(bits: int) -> int:
    """Weights are symmetric, so the most negative qvalue of `bits` bits goes unused."""
    return 2 ** (bits - 1) - 1


PAIR_LIMIT = 128
"""Without VNNI, x86 adds two products of uint8 and int8 in 16 bits (`vpmaddubsw`). That cannot
saturate if the two weights add up to no more than this, since 255 * 128 < 2**15."""

Pairing = Literal["none", "neighbours", "any"]
"""Which weights a runtime may add so: none, those of input channels 2j and 2j + 1, or any two."""


def pair_sums(weights: np.ndarray) -> np.ndarray:
    """Of neighbouring input channels. An odd last one has no pair."""
    return weights[..., :-1:2, :] + weights[..., 1::2, :]
