"""Made-up inputs, for where there is no data."""

import itertools
from collections.abc import Iterable

import numpy as np

from kquant.core.graph import Shape

TRIAL_LENGTHS = (32, 8, 128)
"""Tried in turn for unknown heights, widths and lengths, until a model accepts one."""


def made_up(
    shape: Shape,
    dtype: str,
    batch: int,
    lengths: int | Iterable[int],
    span: tuple[float, float],
    generator: np.random.Generator,
) -> np.ndarray:
    """Random values within `span`. `batch` and `lengths` stand in for the unknown sizes."""
    spare = itertools.repeat(lengths) if isinstance(lengths, int) else iter(lengths)
    sizes = [size or (next(spare) if axis else batch) for axis, size in enumerate(shape)]
    low, high = span
    if dtype == "string":
        return np.full(sizes, str(high).encode(), object)
    if "float" in dtype:  # Mostly near the middle, as real data is, or every layer would saturate.
        return np.asarray(low + (high - low) * generator.beta(4, 4, sizes), dtype)
    return np.asarray(generator.integers(int(low), int(high), sizes, endpoint=True), dtype)
