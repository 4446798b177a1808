"""The calibrators: each says how far to shrink a tensor's min/max ranges."""

from collections.abc import Callable

import numpy as np

from kquant.calibration.histogram import Histogram
from kquant.numerics import MAX_CODE, Grid

PERCENTILE = 99.995

_FACTORS = 2.0 ** -np.arange(0, 3, 1 / 8)


def shrink_factor(calibrator: str, histogram: Histogram, ranges: np.ndarray, grid: Grid, weights: np.ndarray | None) -> float:
    """The factor for `ranges`, which `grid` covers, that this calibrator likes best."""
    # Each bin as a share of the distance from zero to its end of the grid.
    extent = np.stack([ranges[1], -ranges[0]], axis=1)[..., None]
    values = np.minimum(histogram.magnitudes, extent)
    codes = np.stack([MAX_CODE - grid.zero_point, grid.zero_point], axis=1)[..., None]
    reach = np.maximum(codes, 0.5) * grid.scale[:, None, None]
    counts = histogram.counts
    if calibrator == "mse" and weights is not None:
        counts = counts * (weights / np.maximum(counts[..., 1:].sum((1, 2)), 1))[:, None, None]
    used = (histogram.counts > 0) & (values > histogram.magnitudes[0])
    if not used.any():
        return 1.0
    reach, steps = (
        np.broadcast_to(a, used.shape)[used] for a in (reach, grid.scale[:, None, None])
    )
    return _CALIBRATORS[calibrator](values[used] / reach, counts[used], reach, steps)


def _percentile(shares: np.ndarray, counts: np.ndarray, *_: np.ndarray) -> float:
    order = np.argsort(shares)
    below = np.cumsum(counts[order], dtype=np.float64)
    return float(min(shares[order[np.searchsorted(below, below[-1] * PERCENTILE / 100)]], 1.0))


def _mse(shares: np.ndarray, counts: np.ndarray, reach: np.ndarray, steps: np.ndarray) -> float:
    """Least squared error: clipping grows as the range shrinks, and rounding falls."""
    rounding = np.sum(counts * np.square(steps, dtype=np.float64)) / 12
    tail = shares > _FACTORS[-1]
    shares, weights = shares[tail], counts[tail] * np.square(reach[tail], dtype=np.float64)
    errors = [
        np.sum(weights * np.square(np.maximum(shares - factor, 0))) + rounding * factor**2
        for factor in _FACTORS
    ]
    return float(_FACTORS[np.argmin(errors)])


def _entropy(shares: np.ndarray, counts: np.ndarray, *_: np.ndarray) -> float:
    """Most information kept: the entropy of the codes, where clipped values all share one."""
    total = counts.sum(dtype=np.float64)

    def information(factor: float) -> float:
        # Halving the step adds a bit to each value that fits; a clipped one loses all of its own.
        clipped = counts[shares > factor].sum() / total
        return float((1 - clipped) * -np.log2(factor) - clipped * _BITS_LOST)

    return float(max(_FACTORS, key=information))


_BITS_LOST = 8

_CALIBRATORS: dict[str, Callable[..., float]] = {
    "percentile": _percentile,
    "mse": _mse,
    "entropy": _entropy,
}
