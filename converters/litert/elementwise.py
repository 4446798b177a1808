"""Sums, products and activations on codes whose grids differ by channel."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import ArrayLike

from kquant import float_ops, ops
from kquant.converters.litert import grids, kernels
from kquant.converters.litert.flatbuffer import File, Label, Value, constant
from kquant.converters.litert.grids import Range
from kquant.converters.litert.kernels import Codes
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

_SHUT_BELOW = {"swish": -_FLAT_BEYOND["sigmoid"], "hard_swish": -3.0}

_ADD_RATIOS = (2.0**-9, 2.0**7)
_MUL_RATIOS = (2.0**-15, 2.0**7)
"""Of input to output scales. XNNPACK's limits are a factor of two wider."""

_TYPICAL_INPUT = 1.2
"""About how far from zero a swish's input is where its gate is neither open nor shut."""

_TYPICAL_CODE = 40
"""About how many steps from zero a gated tensor is, counting that a gate errs alike everywhere."""

_WORTH_A_PASS = 1.1
"""How much coarser a grid may be, if that spares a pass over the tensor."""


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


def gated(file: File, x: Codes, gate: Codes, gate_span: Range, y: Value, grid: Grid) -> Codes:
    """`x` times a small tensor in `gate_span`, on a grid in proportion to `grid`.

    The gate is rescaled by channel so that the product has that profile. One seldom open would
    leave the others few levels, so its product is coarser, and is rescaled afterwards.
    """
    x, span = kernels.with_true_zero(file, x), grids.reach(grid)
    target = grids.covering(span, grid.scale)
    profile = target.scale / x.grid.scale
    folded = grids.covering(gate_span, profile)
    # Candidates: ever finer steps for the gate, as far as each channel's range allows.
    finest = grids.covering(gate_span, np.maximum(grids.fitted(gate_span).scale, 1e-6)).scale
    steps = np.maximum(folded.scale / np.geomspace(1, 128, 29)[:, None], finest)
    errors = steps / profile  # Of the gate, in steps of the product for each step of `x`.
    coarseness = errors / errors.min(1, keepdims=True)
    noises = np.mean(coarseness**2 + (_TYPICAL_CODE * errors) ** 2, 1)
    if noises[0] > _WORTH_A_PASS**2 * noises.min():
        folded = grids.covering(gate_span, steps[noises.argmin()])
    if not grids.is_proportional(gate.grid.scale, folded.scale):
        gate = kernels.regrid(file, gate, folded)
    result = multiply(file, x, gate, y, span)
    if grids.is_proportional(result.grid.scale, grid.scale):
        return result
    # Most channels keep their codes, and so are not rounded again.
    scale = grid.scale * (result.grid.scale / grid.scale).min()
    zero_point = np.clip(np.rint(-span[0] / scale), 0, MAX_CODE)
    return kernels.regrid(file, result, Grid.of(scale, zero_point))


def input_grid(op: ops.Activation, grid: Grid) -> Grid | None:
    """The grid on which `op` reads values that fit `grid`; None if int8 would lose too much."""
    channels = len(grid.scale)
    if op.is_clip:
        return grids.clipping(grid, op.live_range[1])
    if op.name == "hard_sigmoid":  # Saturation computes it.
        return Grid.of(np.full(channels, 6 / MAX_CODE), MAX_CODE / 2)
    if op.name in _FLAT_BEYOND:
        end = _FLAT_BEYOND[op.name]
        # Fitted once, so that the codes a conv wrote for this table are not rounded again.
        is_fitted = grids.is_flat(grid) and grid.scale[0] * (MAX_CODE // 2 - 1) <= end
        return grid if is_fitted else grids.covering(grids.reach(grid, -end, end))
    if op.name in GATES and not grids.is_centred(grid):  # MUL takes one zero point.
        span = grids.reach(grid, _SHUT_BELOW[op.name])
        flat, centred = grids.covering(span), grids.centred(span)
        is_fine = grids.coarseness(flat, grid) <= _WORTH_A_PASS * grids.coarseness(centred, grid)
        return flat if is_fine else centred
    if op.name in GATES or op.name == "leaky_relu":
        return grid if grids.is_centred(grid) else grids.centred(grids.reach(grid))
    table = grids.covering(grids.reach(grid))
    return table if table.scale[0] <= grids.COARSEST * np.median(grid.scale) else None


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
        gate = _graded(file, _gate(file, GATES[op.name], x), op, source, span, grid)
        return multiply(file, kernels.regrid(file, x, source), gate, y, span)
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


def _gate(file: File, op: ops.Activation, x: Codes) -> Codes:
    """Where `x` has one scale, operators on it alone, which XNNPACK merges into one table."""
    is_labelled = grids.is_same(x.grid, grids.flat(x.label, 1))
    if not (is_labelled and _within(x.label.scale * MAX_CODE / 6, _ADD_RATIOS)):
        result = activation(file, op, x, Grid.of(np.full_like(x.grid.scale, 1 / MAX_CODE), 0))
        assert result is not None
        return result
    if op.name == "sigmoid":
        label = FIXED_OUTPUTS["LOGISTIC"]
        y = Value(x.value.name, x.shape, "int8", label)
        return Codes(file.add("LOGISTIC", [x.value], y), grids.flat(label, len(x.grid.scale)))
    three = constant("three", [MIDDLE_CODE - 1], "int8", [3 / (MIDDLE_CODE - 1)])
    y = Value(x.value.name, x.shape, "int8", Label(6 / MAX_CODE, 0))  # Saturation is the relu6.
    file.add("ADD", [x.value, three], y, schema.AddOptionsT())
    return Codes(y, grids.flat(Label(1 / MAX_CODE, 0), len(x.grid.scale)))


def _graded(
    file: File, gate: Codes, op: ops.Activation, source: Grid, span: Range, grid: Grid
) -> Codes:
    """`gate` with as many levels in each channel as make the product about as fine as `grid`.

    A product's profile is that of its factors. A channel that is mostly negative has a wide
    input and a narrow result, so it needs many levels. A wide result does with few.
    """
    low, high = grids.reach(source)
    typical = np.minimum(np.maximum(-low, high) / 2, _TYPICAL_INPUT)

    def noise(steps: np.ndarray, levels: ArrayLike) -> np.ndarray:
        return np.mean((steps**2 + np.square(typical / levels)) / grid.scale**2, -1)

    most = MAX_CODE / np.maximum(image(GATES[op.name], source)[1], 1 / MAX_CODE)
    # For each of MUL's multipliers, the steps of a product with a gate of one level.
    whole = np.geomspace(4, 512, 64)[:, None] * source.scale
    levels = np.floor(np.clip(whole / grids.centred(span).scale, 1, most))  # Open is exactly 1.
    noises = noise(whole / levels, levels)
    if noise(grids.covering(span, source.scale).scale, MAX_CODE) <= _WORTH_A_PASS**2 * noises.min():
        return gate
    return kernels.regrid(file, gate, Grid.of(1 / levels[noises.argmin()], 0))


def image(op: ops.Activation, source: Grid) -> Range:
    """The range of `op` over every code of `source`."""
    codes = np.arange(MAX_CODE + 1)[:, None]
    (values,) = float_ops.evaluate(op, [tf.constant(source.dequantize(codes))])
    return np.min(values, 0), np.max(values, 0)
