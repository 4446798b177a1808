"""The arithmetic of 8-bit codes.

Every quantized activation is a uint8 code with `real = scale * (code - zero_point)`, where
both factors may differ by channel (the last axis). A signed tensor has zero point 128.
Runtimes take one scale a tensor, so the rest is folded into the neighbours' weights and biases.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

MAX_CODE = 255
MIDDLE_CODE = 128


@dataclass(frozen=True, eq=False)
class Grid:
    """The real values that a tensor's codes stand for: a scale and a zero point a channel."""

    scale: np.ndarray
    zero_point: np.ndarray

    @staticmethod
    def of(scale: ArrayLike, zero_point: ArrayLike) -> "Grid":
        """A grid from scalars or vectors, stored as float32 vectors of one length."""
        scales, zero_points = np.broadcast_arrays(np.atleast_1d(scale), zero_point)
        return Grid(scales.astype(np.float32), zero_points.astype(np.float32))

    @property
    def has_one_scale(self) -> bool:
        return bool(np.all(self.scale == self.scale[0]))

    @property
    def has_one_zero_point(self) -> bool:
        return bool(np.all(self.zero_point == self.zero_point[0]))

    def has_zero_point(self, code: int) -> bool:
        return bool(np.all(self.zero_point == code))

    def channels(self, index: slice | np.ndarray) -> "Grid":
        return Grid(self.scale[index], self.zero_point[index])

    def tiled(self, times: int) -> "Grid":
        return Grid(np.tile(self.scale, times), np.tile(self.zero_point, times))

    def quantize(self, real: np.ndarray) -> np.ndarray:
        """Round to the nearest code, ties to even, and saturate."""
        return np.clip(np.rint(real / self.scale) + self.zero_point, 0, MAX_CODE).astype(np.uint8)

    def dequantize(self, codes: np.ndarray) -> np.ndarray:
        return (codes.astype(np.float32) - self.zero_point) * self.scale


def largest_weight(bits: int) -> int:
    """Weights are symmetric, so the most negative code of `bits` bits goes unused."""
    return 2 ** (bits - 1) - 1


def sqnr(signal: ArrayLike, approximation: ArrayLike) -> float:
    """Signal-to-quantization-noise ratio in dB; infinite where the two are equal."""
    exact = np.asarray(signal, np.float64)
    noise = np.sum(np.square(exact - np.asarray(approximation, np.float64)))
    if noise == 0:
        return float("inf")
    return float(10 * np.log10(max(np.sum(np.square(exact)), 1e-300) / noise))
