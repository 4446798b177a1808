"""The mean over the spatial axes, on codes whose grid differs by channel.

MEAN cannot change a profile. A depthwise conv can, but is fast only up to 25 taps. So large
means are taken in stages, each on a grid that keeps its rounding small beside the last one's.
"""

import math
from dataclasses import replace

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from kquant import ops
from kquant.converters.litert import grids, kernels
from kquant.converters.litert.flatbuffer import File, Label, Value, constant
from kquant.converters.litert.kernels import Codes
from kquant.graph import Shape
from kquant.numerics import Grid

_SIDE = 5
_MOST_TAPS = _SIDE**2
"""XNNPACK's fast depthwise kernels stop here."""

_RATIOS = (2.0**-7, 2.0**7)
"""Of MEAN's output scale to its input's."""


def mean(file: File, x: Codes, shape: Shape, grid: Grid) -> Codes | None:
    """On `grid`, if the lengths are known. None if int8 would lose too much."""
    label, direct = _direct_grid(x, grid)
    if None not in x.shape[1:] and not grids.is_same(direct, grid):
        y = _in_stages(file, x, grid)
    elif np.median(direct.scale / grid.scale) <= grids.COARSEST:
        axes = constant("axes", range(1, len(x.shape) - 1), "int32")
        result = Value(x.value.name, shape, "int8", label)
        options = schema.ReducerOptionsT(keepDims=len(shape) == len(x.shape))
        return Codes(file.add("MEAN", [x.value, axes], result, options), direct)
    else:
        return None
    return _shaped(file, y, shape)


def _direct_grid(x: Codes, grid: Grid) -> tuple[Label, Grid]:
    """The finest grid that one MEAN can write and that reaches all of `grid`."""
    shift = x.grid.zero_point - x.label.zero_point
    low, high = (end / x.grid.scale + shift for end in grids.reach(grid))
    step, zero_point = grids.label_of(grids.covering((low, high)))
    step = float(np.clip(step, *_RATIOS))
    label = Label(x.label.scale * step, zero_point)
    return label, Grid.of(x.grid.scale * step, zero_point + shift / step)


def _in_stages(file: File, x: Codes, grid: Grid) -> Codes:
    batch, *lengths, channels = x.shape
    count = math.prod(length or 1 for length in lengths)
    if len(lengths) != 2:
        x = _shaped(file, x, (batch, 1, count, channels))
    # Measured from the code that pads, so that padding adds nothing. The last stage adds it back.
    origin = (x.label.zero_point - x.grid.zero_point) * x.grid.scale
    x = Codes(x.value, Grid.of(x.grid.scale, x.label.zero_point))
    padded = 1
    while _area(x) > _MOST_TAPS**2:
        x, block = _blocks(file, x)
        padded *= block
    area = _area(x)
    if area > _MOST_TAPS:
        low, high = (end - origin for end in grids.reach(grid))
        x, area = _interleaved(file, x, (low, high))
    gain = np.array([padded * area / count])
    window = replace(ops.Window.pointwise(2), size=(x.shape[1] or 1, x.shape[2] or 1))
    affine = ops.Affine(gain, origin)
    return kernels.window_mean(file, x, window, (batch, 1, 1, channels), grid, affine=affine)


def _blocks(file: File, x: Codes) -> tuple[Codes, int]:
    """The mean of each block of neighbours, and a block's size. So many roundings average out."""
    batch, height, width, channels = x.shape
    assert height and width
    rows = min(height, max(_SIDE, _MOST_TAPS // width))
    size = (rows, _MOST_TAPS // rows)
    shape = (batch, -(-height // size[0]), -(-width // size[1]), channels)
    window = ops.Window(size, size, (1, 1), "same")
    return kernels.window_mean(file, x, window, shape, x.grid, x.label), math.prod(size)


def _interleaved(file: File, x: Codes, span: grids.Range) -> tuple[Codes, int]:
    """The means of a few parts, and the area with padding.

    Each part samples the whole image, so it needs little more than `span`, the range of the mean.
    """
    batch, area, channels = x.shape[0], _area(x), x.shape[-1]
    parts = -(-area // _MOST_TAPS)
    taps = -(-area // parts)
    x = _shaped(file, x, (batch, 1, area, channels))
    if spare := parts * taps - area:
        x = Codes(kernels.pad(file, x.value, ((0, 0), (0, spare))), x.grid)
    # The errors of the parts average out by as much as their range is widened.
    middle, half = (span[0] + span[1]) / 2, (span[1] - span[0]) / 2 * math.sqrt(parts)
    low, high = np.clip([middle - half, middle + half], *grids.reach(x.grid))
    window = ops.Window((1, taps), (1, 1), (1, parts), ((0, 0), (0, 0)))
    grid, shape = grids.fitted((low, high)), (batch, 1, parts, channels)
    if 2 * parts > _MOST_TAPS:
        return kernels.window_mean(file, x, window, shape, grid), parts * taps
    # Two roundings half a step apart, once averaged, are twice as fine as one.
    label = grids.label_of(grid)
    shifted = (Grid.of(grid.scale, grid.zero_point + shift) for shift in (-0.25, 0.25))
    copies = [kernels.window_mean(file, x, window, shape, each, label).value for each in shifted]
    both = Value(x.value.name, (batch, 1, 2 * parts, channels), "int8", label)
    return Codes(kernels.concat(file, copies, both, axis=2), grid), parts * taps


def _area(x: Codes) -> int:
    return (x.shape[1] or 1) * (x.shape[2] or 1)


def _shaped(file: File, x: Codes, shape: Shape) -> Codes:
    return x if x.shape == shape else Codes(kernels.reshape(file, x.value, shape), x.grid)
