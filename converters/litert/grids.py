"""Grids that LiteRT's operators can work on, fitted to the ranges of the graph's own."""

import numpy as np
from numpy.typing import ArrayLike

from kquant.converters.litert.flatbuffer import Label
from kquant.numerics import MAX_CODE, Grid

Range = tuple[np.ndarray, np.ndarray]
"""Each channel's lowest and highest value."""

COARSEST = 3.0
"""How many of a typical channel's steps one step may span, where channels must share it."""

_FINEST = 1e-12


def reach(grid: Grid, low: float = -np.inf, high: float = np.inf) -> Range:
    """The range that `grid` covers, cut to `low` and `high`."""
    scale, zero_point = grid.scale.astype(np.float64), grid.zero_point
    ends = -zero_point * scale, (MAX_CODE - zero_point) * scale
    return np.clip(ends[0], low, high), np.clip(ends[1], low, high)


def label_of(grid: Grid) -> Label:
    """The widest channel's scale and the mean zero point: the grid itself, if it is flat."""
    zero_point = np.clip(np.rint(grid.zero_point.mean()), 0, MAX_CODE)
    return Label(float(grid.scale.max()), int(zero_point))


def flat(label: Label, channels: int) -> Grid:
    return Grid.of(np.full(channels, label.scale), label.zero_point)


def is_centred(grid: Grid) -> bool:
    """Whether one code stands for zero in every channel."""
    return bool(np.abs(grid.zero_point - label_of(grid).zero_point).max() < 1e-3)


def is_flat(grid: Grid) -> bool:
    return is_centred(grid) and is_proportional(grid.scale, 1.0)


def is_proportional(scale: np.ndarray, other: ArrayLike) -> bool:
    ratio = scale / other
    return bool(np.allclose(ratio, ratio[0], rtol=1e-5, atol=0))


def is_same(grid: Grid, other: Grid) -> bool:
    same_zero = np.allclose(grid.zero_point, other.zero_point, rtol=0, atol=1e-3)
    return bool(same_zero and np.allclose(grid.scale, other.scale, rtol=1e-5, atol=0))


def coarseness(grid: Grid, planned: Grid) -> float:
    """The steps of `grid` in planned ones, as the root mean square over the channels."""
    return float(np.sqrt(np.mean(np.square(grid.scale / planned.scale))))


def fitted(span: Range) -> Grid:
    """The finest grid for `span` and zero, with a scale and a zero point for each channel."""
    low, high = np.minimum(span[0], 0), np.maximum(span[1], 0)
    scale = np.maximum((high - low) / MAX_CODE, _FINEST)
    return Grid.of(scale, np.rint(-low / scale))


def covering(span: Range, profile: ArrayLike = 1.0) -> Grid:
    """The finest grid for `span` with one zero point, and scales in proportion to `profile`."""
    shares = np.broadcast_to(profile, span[0].shape)
    below, above = max(-(span[0] / shares).min(), 0), max((span[1] / shares).max(), 0)
    steps = _steps(np.array([below]), np.array([above]))[:, 0]
    zero_point = int(steps.argmin())
    return Grid.of(shares * steps[zero_point], zero_point)


def centred(span: Range) -> Grid:
    """The finest grid for `span` with one zero point, and a scale for each channel."""
    steps = _steps(np.maximum(-span[0], 0), np.maximum(span[1], 0))
    zero_point = int(np.square(steps / steps.min(0)).sum(1).argmin())
    return Grid.of(steps[zero_point], zero_point)


def _steps(below: np.ndarray, above: np.ndarray) -> np.ndarray:
    """For each zero point and each channel, the step that reaches both ends."""
    codes = np.arange(MAX_CODE + 1.0)[:, None]
    # An end with no codes may still lie a fraction of a step from zero.
    down, up = np.maximum(codes, 0.25), np.maximum(MAX_CODE - codes, 0.25)
    return np.maximum(np.maximum(below / down, above / up), _FINEST)


def widened(grid: Grid, factor: float) -> Grid:
    """`grid` reaching `factor` times as far from zero."""
    return Grid.of(grid.scale * factor, grid.zero_point)


def clipping(grid: Grid, ceiling: float = np.inf) -> Grid:
    """The part of `grid` from zero to `ceiling`, so that saturation computes a relu."""
    _, high = reach(grid, high=ceiling)
    return Grid.of(np.maximum(high, np.minimum(grid.scale, ceiling)) / MAX_CODE, 0)
