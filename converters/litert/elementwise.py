"""Sums, products, means and activations on codes whose grids differ by channel."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema

from kquant import float_ops, ops
from kquant.converters.litert import grids, kernels
from kquant.converters.litert.flatbuffer import File, Label, Value, constant
from kquant.converters.litert.grids import Range
from kquant.converters.litert.kernels import Codes
from kquant.graph import Shape
from kquant.numerics import MAX_CODE, MIDDLE_CODE, Grid

GATES = {"swish": ops.Activation("sigmoid"), "hard_swish": ops.Activation("hard_sigmoid")}
"""These are `x * gate(x)`, and only the gate needs its input on one scale."""

FIXED_OUTPUTS = {"LOGISTIC": Label(1 / 256, 0), "TANH": Label(1 / 128, MIDDLE_CODE)}

_TABLES = {
    "sigmoid": "LOGISTIC",
    "tanh": "TANH",
    "elu": "ELU",
    "gelu": "GELU",
    "gelu_tanh": "GELU",
}
_FLAT_BEYOND = {"sigmoid": 6.25, "tanh": 3.125}
"""Further from zero than this, the int8 output no longer changes."""

_COARSEST = 3.0
"""How many of a typical channel's steps one step may span, where channels must share it."""

_ADD_RATIOS = (2.0**-9, 2.0**7)
_MUL_RATIOS = (2.0**-15, 2.0**7)
"""Of input to output scales. XNNPACK's limits are a factor of two wider."""

_MOST_TAPS = 25
"""XNNPACK's fast depthwise kernels stop here."""


def add(
    file: File, x: Codes, span: Range, make: Callable[[Grid, Label], Codes], y: Value, grid: Grid
) -> Codes:
    """`x` plus a tensor in the range `span`, which `make` writes on the grid that it is given.

    That grid takes up the difference between the zero points of `x` and of the sum.
    """
    ratio = float(x.grid.scale[0] / grid.scale[0])
    if not (grids.is_proportional(x.grid.scale, grid.scale) and _within(ratio, _ADD_RATIOS)):
        low, high = grids.reach(x.grid)
        ratio = float(np.clip(((high - low) / grid.scale).max() / MAX_CODE, *_ADD_RATIOS))
        x = kernels.regrid(file, x, Grid.of(grid.scale * ratio, x.grid.zero_point))
    label = Label(x.label.scale / ratio, grids.label_of(grid).zero_point)
    shift = grid.zero_point - label.zero_point - ratio * (x.grid.zero_point - x.label.zero_point)
    # Beyond these ends the sum saturates, whatever `x` is.
    (x_low, x_high), (y_low, y_high) = grids.reach(x.grid), grids.reach(grid)
    low, high = (np.clip(end, y_low - x_high, y_high - x_low) / grid.scale + shift for end in span)
    step, zero_point = grids.label_of(grids.covering((low, high)))
    step = float(np.clip(step, *_ADD_RATIOS))
    other = make(
        Grid.of(grid.scale * step, zero_point + shift / step), Label(label.scale * step, zero_point)
    )
    y.set_label(label)
    return Codes(file.add("ADD", [x.value, other.value], y, schema.AddOptionsT()), grid)


def _within(ratio: float, limits: tuple[float, float]) -> bool:
    return limits[0] <= ratio <= limits[1]


def multiply(file: File, a: Codes, b: Codes, y: Value, span: Range) -> Codes:
    """The product, which lies in `span`. Its profile is the product of its factors' profiles."""
    a, b = kernels.with_true_zero(file, a), kernels.with_true_zero(file, b)
    profile = a.grid.scale.astype(np.float64) * b.grid.scale
    corners = [p * q for p in grids.reach(a.grid) for q in grids.reach(b.grid)]
    limits = np.min(corners, 0), np.max(corners, 0)
    grid = grids.covering((np.clip(span[0], *limits), np.clip(span[1], *limits)), profile)
    ratio = float(np.clip(profile[0] / grid.scale[0], *_MUL_RATIOS))
    y.set_label(Label(a.label.scale * b.label.scale / ratio, int(grid.zero_point[0])))
    file.add("MUL", [a.value, b.value], y, schema.MulOptionsT())
    return Codes(y, Grid.of(profile / ratio, grid.zero_point))


def mean(file: File, x: Codes, shape: Shape, grid: Grid) -> Codes | None:
    """The mean over the spatial axes; None if int8 would lose too much.

    MEAN cannot change a profile, so it leaves a few columns for a conv to finish. Their
    rounding errors then average out too.
    """
    batch, *lengths, channels = x.shape
    if None in lengths:
        return _mean_of_any_size(file, x, shape, grid)
    size = math.prod(length or 1 for length in lengths)
    kept = max(n for n in range(1, _MOST_TAPS + 1) if size % n == 0)
    if kept == 1 < size:
        return _mean_of_any_size(file, x, shape, grid)
    if x.shape != (columns := (batch, size // kept, kept, channels)):
        x = Codes(kernels.reshape(file, x.value, columns), x.grid)
    if kept < size:
        x = Codes(_mean_over(file, x, [1], x.label), x.grid)
    window = replace(ops.Window.pointwise(2), size=(1, kept))
    return _shaped(file, kernels.window_mean(file, x, window, (batch, 1, 1, channels), grid), shape)


def _mean_of_any_size(file: File, x: Codes, shape: Shape, grid: Grid) -> Codes | None:
    """One MEAN, onto the finest grid that has the input's profile and reaches all of `grid`."""
    shift = x.grid.zero_point - x.label.zero_point
    low, high = (end / x.grid.scale + shift for end in grids.reach(grid))
    step, zero_point = grids.label_of(grids.covering((low, high)))
    step = float(np.clip(step, 2.0**-7, 2.0**7))
    if np.median(x.grid.scale * step / grid.scale) > _COARSEST:
        return None
    axes = list(range(1, len(x.shape) - 1))
    y = _mean_over(file, x, axes, Label(x.label.scale * step, zero_point))
    return _shaped(file, Codes(y, Grid.of(x.grid.scale * step, zero_point + shift / step)), shape)


def _mean_over(file: File, x: Codes, axes: list[int], label: Label) -> Value:
    shape = tuple(1 if axis in axes else length for axis, length in enumerate(x.shape))
    inputs, y = (
        [x.value, constant("axes", axes, "int32")],
        Value(x.value.name, shape, "int8", label),
    )
    return file.add("MEAN", inputs, y, schema.ReducerOptionsT(keepDims=True))


def _shaped(file: File, x: Codes, shape: Shape) -> Codes:
    return x if x.shape == shape else Codes(kernels.reshape(file, x.value, shape), x.grid)


def input_grid(op: ops.Activation, grid: Grid) -> Grid | None:
    """The grid on which `op` reads values that fit `grid`; None if int8 would lose too much."""
    channels = len(grid.scale)
    if op.is_clip:
        return grids.clipping(grid, op.live_range[1])
    if op.name == "hard_sigmoid":  # Saturation computes it.
        return Grid.of(np.full(channels, 6 / MAX_CODE), MAX_CODE / 2)
    if op.name in _FLAT_BEYOND:
        end = _FLAT_BEYOND[op.name]
        return grids.flat(Label(end / (MAX_CODE // 2), MIDDLE_CODE), channels)
    if op.name in GATES or op.name == "leaky_relu":
        return grid if grids.is_centred(grid) else grids.centred(grids.reach(grid))
    table = grids.covering(grids.reach(grid))
    return table if table.scale[0] <= _COARSEST * np.median(grid.scale) else None


def activation(file: File, op: ops.Activation, x: Codes, grid: Grid) -> Codes | None:
    """`op` of `x`, whose result fits `grid`. The codes come back on a grid that suits `op`."""
    source = input_grid(op, grid if op.is_clip else x.grid)
    if source is None:
        return None
    if op.is_clip:
        return kernels.regrid(file, x, source)
    if op.name == "hard_sigmoid":
        x = kernels.regrid(file, x, source, Label(1 / MAX_CODE, 0))
        return Codes(x.value, grids.flat(x.label, len(source.scale)))
    low, high = np.clip(image(op, source), *grids.reach(grid))
    y, span = Value(x.value.name, x.shape, "int8"), (low, high)
    if op.name in GATES:
        factor = activation(file, GATES[op.name], x, grid)
        assert factor is not None
        return multiply(file, kernels.regrid(file, x, source), factor, y, span)
    x = kernels.regrid(file, x, source, grids.label_of(source))
    options: Any = None
    if op.name == "leaky_relu":  # It commutes with the profile.
        name, options = "LEAKY_RELU", schema.LeakyReluOptionsT(op.slope)
        result = grids.covering(span, source.scale)
    elif (name := _TABLES[op.name]) in FIXED_OUTPUTS:
        result = grids.flat(FIXED_OUTPUTS[name], len(source.scale))
    else:
        result = grids.covering(span)
    if name == "GELU":
        options = schema.GeluOptionsT(approximate=op.name == "gelu_tanh")
    y.set_label(grids.label_of(result))
    return Codes(file.add(name, [x.value], y, options), result)


def image(op: ops.Activation, source: Grid) -> Range:
    """The range of `op` over every code of `source`."""
    codes = np.arange(MAX_CODE + 1)[:, None]
    (values,) = float_ops.evaluate(op, [tf.constant(source.dequantize(codes))])
    return np.min(values, 0), np.max(values, 0)
