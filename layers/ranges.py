"""From the range of each channel to a grid, and how ranges follow the data in training.

A range is a (2, channels) tensor of lows and highs, and always includes zero.
"""

from collections.abc import Sequence

import tensorflow as tf

from kquant.numerics import MAX_CODE, MIDDLE_CODE
from kquant.plan import Site

Bounds = tuple[float | None, float | None]

FAST, SLOW = 0.2, 0.01
"""How far a range moves toward a batch's. Clipping hurts more than slack, so it grows fast."""

NARROWEST = 2.0**-16
"""The least width of a channel, as a share of the widest one's."""

DEAD_WIDTH = 1e-3
"""The width given to a tensor that was always zero."""


def extremes(x: tf.Tensor, channels: int) -> tf.Tensor:
    """The lowest and highest value of each channel."""
    if channels == 1:  # TensorFlow is slow to reduce a single column.
        return tf.reshape([tf.reduce_min(x), tf.reduce_max(x)], (2, 1))
    rows = tf.reshape(x, (-1, channels))
    return tf.stack([tf.reduce_min(rows, 0), tf.reduce_max(rows, 0)])


def bounded(site: Site, ranges: tf.Tensor) -> tf.Tensor:
    """`ranges` widened to include zero, and cut to what the site's activation can use."""
    floor, ceiling = _finite(site.bounds)
    return tf.stack(
        [tf.clip_by_value(ranges[0], floor, 0), tf.clip_by_value(ranges[1], 0, ceiling)]
    )


def advance(
    sites: Sequence[Site],
    ranges: Sequence[tf.Tensor],
    x: tf.Tensor,
    measured: tf.Tensor,
    profile: tf.Tensor,
    leads: bool,
    log_gain: tf.Tensor,
) -> tuple[tf.Tensor, ...]:
    """One training step of the first site: its new ranges, profile, step and zero points.

    Args:
        sites, ranges: Its own, and if it `leads` a family, those of the other members.
        x: The batch, or its extremes.
        measured: Whether its ranges come from data already.
    """
    seen = extremes(x, profile.shape[0])
    # One overflowing batch, as happens in float16, must not poison the ranges.
    seen = bounded(sites[0], tf.where(tf.math.is_finite(seen), seen, ranges[0]))
    far_too_wide = 4 * tf.reduce_max(tf.abs(seen)) < tf.reduce_max(tf.abs(ranges[0]))
    rate = tf.where((tf.abs(seen) > tf.abs(ranges[0])) | far_too_wide, FAST, SLOW)
    moved = tf.where(measured, ranges[0] + rate * (seen - ranges[0]), seen)
    if leads:
        # Batches say little about a quiet channel's peaks, so training never narrows a share.
        # With only one batch to go by, a share starts halfway between its own and 1.
        needed = shares(list(zip(sites, [moved, *ranges[1:]], strict=True)))
        profile = tf.where(measured, tf.maximum(profile, needed), tf.sqrt(needed))
    return moved, profile, *fit(sites[0], moved, profile, log_gain)


def clipping_rate(
    bounds: Bounds,
    x: tf.Tensor,
    scale: tf.Tensor,
    low: tf.Tensor,
    high: tf.Tensor,
) -> tf.Tensor:
    """The share of `x` that lies beyond its grid, other than where an activation is flat."""
    x = tf.clip_by_value(x, *_finite(bounds))
    return tf.reduce_mean(tf.cast((x < low - scale / 2) | (x > high + scale / 2), tf.float32))


def _finite(bounds: Bounds) -> tuple[float, float]:
    floor, ceiling = bounds
    return tf.float32.min if floor is None else floor, ceiling or tf.float32.max


def shares(members: Sequence[tuple[Site, tf.Tensor]]) -> tf.Tensor:
    """Each channel's width as a share of the widest one's, for sites that share a profile.

    This is the narrowest profile that clips nothing.
    """
    widths = tf.stack([_widths(site, ranges)[0] for site, ranges in members])
    each = tf.math.divide_no_nan(widths, tf.reduce_max(widths, 1, keepdims=True))
    pooled = tf.maximum(tf.reduce_max(each, 0), NARROWEST)
    return pooled / tf.reduce_max(pooled)


def fit(
    site: Site, ranges: tf.Tensor, profile: tf.Tensor, log_gain: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """The step (the largest scale) and the zero points that cover `ranges`."""
    widths, fixed_zero_point = _widths(site, ranges)
    width = tf.reduce_max(widths / profile)
    width = tf.where(width > 1e-20, width, DEAD_WIDTH) * tf.exp(log_gain)
    floor, ceiling = site.bounds
    if floor == 0 and ceiling is not None:  # Saturation stands in for relu6.
        width = tf.minimum(width, ceiling)
    step = width / MAX_CODE
    if fixed_zero_point is not None:
        return step, fixed_zero_point * tf.ones_like(profile)
    low, high = _low_and_high(site, ranges)
    # Slack is split between the two ends, but none goes below the tensor's lowest value.
    centred = (MAX_CODE - (low + high) / (step * profile)) / 2
    lowest = tf.math.ceil(-tf.reduce_min(low) / (step * profile))
    return step, tf.clip_by_value(tf.math.rint(tf.minimum(centred, lowest)), 0, MAX_CODE)


def _low_and_high(site: Site, ranges: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    low, high = tf.unstack(ranges)
    if not site.uniform:
        return low, high
    return tf.reduce_min(low) * tf.ones_like(low), tf.reduce_max(high) * tf.ones_like(high)


def _widths(site: Site, ranges: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
    """The span that each channel's codes must have, and the zero point if all share one."""
    low, high = _low_and_high(site, ranges)
    if site.zero_point == "channel":
        return high - low, None
    # The split that widens the channels least, in squares and each against its own width.
    relative = tf.math.divide_no_nan(tf.stack([low, high]), high - low)
    below, above = tf.unstack(tf.reduce_sum(tf.square(relative), 1) ** (1 / 3))
    free = tf.math.rint(MAX_CODE * tf.math.divide_no_nan(below, below + above))
    free = tf.clip_by_value(free, 1, MAX_CODE - 1)
    zero_point = tf.where(
        tf.reduce_min(low) < 0, float(MIDDLE_CODE) if site.zero_point == "middle" else free, 0
    )
    steps = tf.maximum(-low / tf.maximum(zero_point, 1), high / (MAX_CODE - zero_point))
    return steps * MAX_CODE, zero_point
