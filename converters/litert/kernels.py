"""LiteRT's operators on codes: conversions, convs, matmuls, pads and pools.

A file states one scale and zero point for a tensor, its label. What the codes really stand
for is their grid. Convs and matmuls make up the difference in their weights' scales and biases.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from kquant import ops
from kquant.converters.ir import LARGEST_BIAS, IntLinear
from kquant.converters.litert import grids
from kquant.converters.litert.flatbuffer import File, Label, Value, constant
from kquant.graph import Shape
from kquant.numerics import Grid

_MULTIPLIERS = (2.0**-31, 255.0)
"""Output steps for each unit of a sum. XNNPACK refuses 256, and the plain kernels flush less."""

_UNCHANGED = ops.Affine(np.ones(1), np.zeros(1))

_SHORT_ROW = 16
"""XNNPACK broadcasts a vector one row at a time, which is slow for rows shorter than this."""


@dataclass(frozen=True)
class Codes:
    """An int8 tensor of the file, and what it stands for."""

    value: Value
    grid: Grid

    @property
    def shape(self) -> Shape:
        return self.value.dims

    @property
    def label(self) -> Label:
        assert self.value.label is not None, f"{self.value.name} has no label yet"
        return self.value.label


def quantize(file: File, x: Value, grid: Grid, label: Label | None = None) -> Codes:
    label = label or grids.label_of(grid)
    offset = (grid.zero_point - label.zero_point) * label.scale
    x = _affine(file, x, label.scale / grid.scale, offset)
    return Codes(file.add("QUANTIZE", [x], Value(x.name, x.dims, "int8", label)), grid)


def dequantize(file: File, x: Codes) -> Value:
    y = file.add("DEQUANTIZE", [x.value], Value(x.value.name, x.shape, "float32"))
    offset = (x.label.zero_point - x.grid.zero_point) * x.grid.scale
    return _affine(file, y, x.grid.scale / x.label.scale, offset)


def _affine(file: File, x: Value, scale: np.ndarray, offset: np.ndarray) -> Value:
    steps = (("MUL", scale, 1, schema.MulOptionsT()), ("ADD", offset, 0, schema.AddOptionsT()))
    for name, vector, neutral, options in steps:
        if np.allclose(vector, neutral, rtol=1e-6, atol=0):
            continue
        if len(x.dims) > 2 and x.dims[-2] and 1 < len(vector) < _SHORT_ROW:
            vector = np.tile(vector, (x.dims[-2], 1))
        factor = constant(f"{x.name}/profile", vector, "float32")
        x = file.add(name, [x, factor], Value(x.name, x.dims, "float32"), options)
    return x


def linear(
    file: File, name: str, op: IntLinear, x: Codes, shape: Shape, grid: Grid, label: Label | None
) -> Codes:
    """`op` without its summand, rounded to `grid`. If it pads, `x` must be centred."""
    label = label or grids.label_of(grid)
    if op.linear.pads:
        x = with_true_zero(file, x)
    wanted = op.scale.astype(np.float64) / grid.scale
    offset = op.bias.astype(np.float64) / grid.scale + (grid.zero_point - label.zero_point)
    multiplier = np.maximum(wanted, np.maximum(np.abs(offset) / LARGEST_BIAS, _MULTIPLIERS[0]))
    if (faint := multiplier > wanted).any():
        weights = op.weights.copy()
        weights[..., faint] = np.rint(weights[..., faint] * (wanted / multiplier)[faint])
        op = replace(op, weights=weights)
    bias = offset / multiplier + op.response(x.label.zero_point - x.grid.zero_point)
    # Past the limit, any sum but zero saturates with either multiplier.
    scales = np.minimum(multiplier, _MULTIPLIERS[1]) * label.scale / x.label.scale
    scales = scales.astype(np.float32)
    biases = constant(f"{name}/bias", np.rint(bias), "int32", scales * np.float32(x.label.scale))
    y = Value(name, shape, "int8", label)
    return Codes(apply_kernel(file, op, x.value, kernel(name, op, scales), biases, y), grid)


def kernel(name: str, op: IntLinear, scales: np.ndarray) -> Value:
    """The weights in LiteRT's layout."""
    if op.linear.kind == "depthwise" and op.weights.ndim == 4:
        return constant(f"{name}/weights", np.moveaxis(op.weights, 2, 0), "int8", scales, axis=3)
    return constant(f"{name}/weights", np.moveaxis(op.weights, -1, 0), "int8", scales)


def apply_kernel(
    file: File, op: IntLinear, x: Value, weights: Value, bias: Value, y: Value
) -> Value:
    """A matmul or a two-dimensional conv, on codes or on floats."""
    options: Any
    if op.linear.window is None:
        options = schema.FullyConnectedOptionsT(keepNumDims=len(x.dims) != 2)
        options.asymmetricQuantizeInputs = x.dtype == "float32" and weights.dtype == "int8"
        return file.add("FULLY_CONNECTED", [x, weights, bias], y, options)
    if op.linear.kind == "depthwise":
        multiplier = op.weights.shape[-1] // op.linear.groups
        name = "DEPTHWISE_CONV_2D"
        options = schema.DepthwiseConv2DOptionsT(depthMultiplier=multiplier)
    else:
        name, options = "CONV_2D", schema.Conv2DOptionsT()
    x, options.padding = _padded(file, x, op.window)
    options.strideH, options.strideW = op.window.strides
    options.dilationHFactor, options.dilationWFactor = op.window.dilations
    return file.add(name, [x, weights, bias], y, options)


def _padded(file: File, x: Value, window: ops.Window) -> tuple[Value, int]:
    if not window.pads:
        return x, schema.Padding.VALID
    if window.padding in ("same", replace(window, padding="same").amounts(x.dims[1:3])):
        return x, schema.Padding.SAME
    assert window.padding != "same"
    return pad(file, x, window.padding), schema.Padding.VALID


def pad(file: File, x: Value, amounts: ops.Amounts) -> Value:
    """Pads with the label's zero point."""
    every = [(0, 0), *amounts, (0, 0)]
    shape = tuple(n and n + sum(added) for n, added in zip(x.dims, every, strict=True))
    return file.add("PAD", [x, constant("paddings", every, "int32")], x.like(shape))


def window_mean(
    file: File,
    x: Codes,
    window: ops.Window,
    shape: Shape,
    grid: Grid,
    label: Label | None = None,
    affine: ops.Affine = _UNCHANGED,
) -> Codes:
    """`affine` of each window's mean, as a depthwise conv, which can write on any grid."""
    assert affine.scale is not None and affine.offset is not None
    channels, weight = len(x.grid.scale), 127
    weights = np.full((*window.size, 1, channels), weight, np.int8)
    scale = x.grid.scale * affine.scale / (weight * math.prod(window.size))
    depthwise = ops.Linear("depthwise", weights.shape, window, channels)
    op = IntLinear.of(depthwise, weights, scale, np.zeros(channels) + affine.offset)
    return linear(file, x.value.name, op, x, shape, grid, label)


def regrid(
    file: File, x: Codes, grid: Grid, label: Label | None = None, affine: ops.Affine = _UNCHANGED
) -> Codes:
    """`affine` of `x` on `grid`, and under `label` if there is one. A new label is exact."""
    if affine is _UNCHANGED and grids.is_same(x.grid, grid) and label in (None, x.label):
        return Codes(x.value, grid)
    image = x
    if len(x.shape) != 4 or x.shape[-1] is None:
        channels = len(grid.scale)
        rows = (None, 1, 1) if None in x.shape[1:] else (x.shape[0], 1, _size(x.shape[1:-1]))
        image = Codes(reshape(file, x.value, (*rows, channels)), x.grid)
    y = window_mean(file, image, ops.Window.pointwise(2), image.shape, grid, label, affine)
    return Codes(reshape(file, y.value, x.shape, like=x.value), grid) if image is not x else y


def _size(shape: Shape) -> int:
    return math.prod(length or 1 for length in shape)


def with_true_zero(file: File, x: Codes) -> Codes:
    """`x` under a label whose zero point stands for zero, as pads and products assume."""
    grid = x.grid if grids.is_centred(x.grid) else grids.centred(grids.reach(x.grid))
    label = grids.label_of(grid)
    if grid is x.grid and label.zero_point == x.label.zero_point:
        return x
    return regrid(file, x, grid, label)


def reshape(file: File, x: Value, shape: Shape, like: Value | None = None) -> Value:
    """`like` is a tensor of that shape, and is needed where two lengths are unknown."""
    if shape.count(None) > 1:
        lengths = _shape_of(file, like, len(shape))
    else:
        lengths = constant("shape", [length or -1 for length in shape], "int32")
    return file.add("RESHAPE", [x, lengths], x.like(shape))


def copy(file: File, x: Any, y: Value) -> Value:
    """LiteRT has no identity operator. `x` may be a tensor that the converter made."""
    return file.add("RESHAPE", [x, _shape_of(file, x, len(y.dims))], y)


def _shape_of(file: File, x: Any, rank: int) -> Value:
    options = schema.ShapeOptionsT(schema.TensorType.INT32)
    return file.add("SHAPE", [x], Value("shape", (rank,), "int32"), options)


def pool(file: File, op: ops.Pool, x: Codes, shape: Shape) -> Codes:
    window = op.window
    # XNNPACK has neither an int8 average pool nor a max pool of one element.
    if not window.pads and (op.kind == "average" or window.size == (1, 1)):
        return window_mean(file, x, window, shape, x.grid, x.label)
    if window.pads and window.padding != "same":
        x = with_true_zero(file, x)
    padded, padding = _padded(file, x.value, window)
    options = schema.Pool2DOptionsT(padding)
    # XNNPACK refuses a stride longer than the window, even along an axis that has one element.
    strides = zip(window.strides, x.shape[1:3], strict=True)
    options.strideH, options.strideW = (1 if length == 1 else step for step, length in strides)
    options.filterHeight, options.filterWidth = window.size
    name = "MAX_POOL_2D" if op.kind == "max" else "AVERAGE_POOL_2D"
    return Codes(file.add(name, [padded], x.value.like(shape), options), x.grid)


def concat(file: File, parts: list[Value], y: Value, axis: int = -1) -> Value:
    return file.add("CONCATENATION", parts, y, schema.ConcatenationOptionsT(axis % len(y.dims)))
