"""The calibrators: each says by what factor to shrink a tensor's ranges."""

import numpy as np
from scipy.stats import entropy

from kquant.calibration.histogram import Histogram
from kquant.core import QMAX, QParams

PERCENTILE = 99.995

_FACTORS = 2.0 ** -np.arange(0, 3, 1 / 8)


def shrink_factor(
    calibrator: str,
    histogram: Histogram,
    extremes: np.ndarray,
    qparams: QParams,
    sensitivity: np.ndarray | None,
) -> float:
    """The factor for `qparams` that "percentile", "mse" or "entropy" likes best.

    Args:
        extremes: The lowest and highest value of each channel that matters.
        sensitivity: The weight of each channel's squared error, if known.
    """
    values = np.minimum(histogram.magnitudes, np.stack([extremes[1], -extremes[0]], 1)[..., None])
    used = (histogram.counts > 0) & (values > histogram.magnitudes[0])  # Zeros are exact.
    channel, side, _ = np.nonzero(used)
    if not len(channel):
        return 1.0
    qvalues = np.stack([QMAX - qparams.zero_point, qparams.zero_point], 1)[channel, side].clip(0.5)
    # Each bin as a share of the way from zero to its end of the range.
    shares, counts = values[used] / (qvalues * qparams.scale[channel]), histogram.counts[used]
    if calibrator == "percentile":
        return _percentile(shares, counts)
    if calibrator == "entropy":
        return _entropy(shares, counts, np.average(qvalues, weights=counts))
    weights = counts * np.square(qparams.scale[channel], dtype=np.float64)
    if sensitivity is not None:
        weights *= sensitivity[channel] / np.bincount(channel, counts)[channel]
    return _mse(shares, weights, qvalues)


def _percentile(shares: np.ndarray, counts: np.ndarray) -> float:
    order = np.argsort(shares)
    below = np.cumsum(counts[order], dtype=np.float64)
    return float(min(shares[order[np.searchsorted(below, below[-1] * PERCENTILE / 100)]], 1.0))


def _mse(shares: np.ndarray, weights: np.ndarray, qvalues: np.ndarray) -> float:
    """Least squared error: as the range shrinks, rounding falls and clipping grows."""
    tail = shares > _FACTORS[-1]
    excess = np.maximum(shares[tail] - _FACTORS[:, None], 0) * qvalues[tail]
    errors = np.square(excess) @ weights[tail] + weights.sum() * _FACTORS**2 / 12
    return float(_FACTORS[np.argmin(errors)])


def _entropy(shares: np.ndarray, counts: np.ndarray, levels: float) -> float:
    """Least KL divergence from the clipped distribution to one that is flat within each level."""
    edges = 2.0 ** np.arange(-12, 1 / 16, 1 / 8)
    mass = np.histogram(shares.clip(edges[0], 1), edges, weights=counts.astype(np.float64))[0]

    def divergence(cut: int) -> float:
        kept = mass[: len(mass) - cut]
        inside, below = edges[: len(kept) + 1], np.append(0, np.cumsum(kept))
        steps = np.linspace(0, inside[-1], round(levels) + 2)
        coded = np.diff(np.interp(inside, steps, np.interp(steps, inside, below)))
        clipped = np.append(kept[:-1], mass[len(kept) - 1 :].sum())
        return float(entropy(clipped, coded + 1e-9))

    return float(_FACTORS[min(range(len(_FACTORS)), key=divergence)])
