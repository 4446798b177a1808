"""Streaming histograms, one for each channel.

Bins are even in the logarithm of the magnitude, so no range needs to be known beforehand.
"""

import numpy as np

_MANTISSA_BITS = 3
_SHIFT = 23 - _MANTISSA_BITS
_BINS = 20 << _MANTISSA_BITS
"""For each sign: twenty octaves. The lowest bin also takes zero, and the highest any excess."""

_HEADROOM = 5 << _MANTISSA_BITS
"""Bins above the first batch's largest value."""


class Histogram:
    """The values of one tensor.

    Attributes:
        counts: (channels, 2, bins): positive values, then negative ones, by rising magnitude.
    """

    def __init__(self, channels: int) -> None:
        self.counts = np.zeros((channels, 2, _BINS), np.float32)
        self._lowest: int | None = None

    def add(self, rows: np.ndarray) -> None:
        """Count a (samples, channels) array."""
        bits = rows.view(np.int32)
        levels = (bits & 0x7FFFFFFF) >> _SHIFT  # A float's top bits are its logarithm.
        if self._lowest is None:
            if not levels.any():
                return
            self._lowest = max(int(levels.max()) + _HEADROOM - _BINS, 0)
        bins = np.clip(levels - self._lowest, 0, _BINS - 1)
        bins += (bits < 0) * np.int32(_BINS) + np.arange(rows.shape[1], dtype=np.int32) * 2 * _BINS
        self.counts += np.bincount(bins.ravel(), minlength=self.counts.size).reshape(
            self.counts.shape
        )

    @property
    def magnitudes(self) -> np.ndarray:
        """The middle of each bin."""
        levels = np.arange(_BINS, dtype=np.int32) + (self._lowest or 0)
        return ((levels << _SHIFT) + (1 << _SHIFT - 1)).view(np.float32)
