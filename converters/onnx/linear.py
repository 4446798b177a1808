"""Convs, dense layers and embeddings, in the patterns that runtimes fuse into integer kernels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kquant.converters.ir import IntLinear
from kquant.converters.onnx import windows
from kquant.converters.onnx.values import Codes, Label, Real, Writer
from kquant.graph import Graph, Node, Shape
from kquant.numerics import MAX_CODE, MIDDLE_CODE, Grid


def emit(out: Writer, graph: Graph, node: Node, inputs: Sequence[Any]) -> Codes | Real:
    x, op = inputs[0], node.op
    shape, output = graph.tensors[node.input].shape, graph.tensors[node.output]
    if op.linear.kind == "embedding":
        return _embedding(out, op, x)
    if isinstance(x, Real):
        return _weights_only(out, op, x, shape)
    grid = graph.grid(node.input)
    # ONNX Runtime's integer matmul can write floats, and its integer conv cannot.
    as_matmul = op.linear.window is None or (output.grid is None and _is_pointwise(op))
    x = out.laid_out(x, channels_first=not as_matmul)
    # OpenVINO gets the size of a strided 1x1 conv wrong if it pads.
    if op.linear.pads and grid.has_one_zero_point and max(op.window.size) > 1:
        x = windows.with_true_zero(x, grid)
    elif op.linear.pads:
        x = windows.pad_for(out, x, grid, op.window, shape)
        op = op.with_window(padding=((0, 0),) * (x.rank - 2))
    # From here on the layer reads `codes - label.zero_point`.
    op = replace(op, bias=op.bias + op.response(x.label.zero_point - grid.zero_point) * op.scale)
    if output.grid and len(inputs) > 1:
        return _with_summand(out, op, x, shape, inputs[1], graph.grid(node.inputs[1]), output.grid)
    if output.grid:  # Saturation is the relu.
        return _onto_grid(out, op, x, shape, output.grid)
    assert len(inputs) == 1, "a layer with a summand writes codes"
    if as_matmul:
        y = Real(_sums(out, op, x, shape), 2) if x.rank == 2 else _matmul(out, op, x)
    elif output.observed:
        y = out.dequantize(_onto_grid(out, op, x, shape, output.observed), output.observed)
    else:
        y = _conv_integer(out, op, x, shape)
    return out.result(out.add("Relu", out.settled(y)), y) if op.relu else y


def _is_pointwise(op: IntLinear) -> bool:
    steps = {*op.window.size, *op.window.strides}
    return steps == {1} and not op.window.pads and op.linear.groups == 1


def _onto_grid(out: Writer, op: IntLinear, x: Codes, shape: Shape, grid: Grid) -> Codes:
    label = Label.of(grid)
    return _rounded(out, op, x, shape, label.scale / grid.scale, grid.zero_point, label)


def _with_summand(
    out: Writer, op: IntLinear, x: Codes, shape: Shape, summand: Codes, theirs: Grid, grid: Grid
) -> Codes:
    """No kernel adds before it rounds, so the layer's own result gets codes in between.

    An integer Add knows nothing of channels, so those codes also carry what the summand's and
    the output's zero points differ by from their labels.
    """
    assert op.partial is not None
    label = Label.of(grid)
    ratio = float(theirs.scale.max()) / label.scale
    summand = out.laid_out(summand, x.channels_first)
    their_zero = summand.label.zero_point
    summand = replace(summand, label=Label(float(theirs.scale.max()), their_zero))
    # In steps of the output:
    shift = (their_zero - theirs.zero_point) * ratio + grid.zero_point - label.zero_point
    ends = op.partial.dequantize(np.array([[0], [MAX_CODE]])) / grid.scale + shift
    # Beyond these, the output saturates whatever the summand is.
    floor = -label.zero_point - (MAX_CODE - their_zero) * ratio
    ceiling = MAX_CODE - label.zero_point + their_zero * ratio
    low, high = np.clip(ends.min(), floor, 0), np.clip(ends.max(), 0, ceiling)
    step = max(float(high - low) / MAX_CODE, 1 / MAX_CODE)
    between = Label(step * label.scale, round(-low / step))
    zero_point = between.zero_point + shift / step
    partial = _rounded(out, op, x, shape, label.scale / grid.scale, zero_point, between)
    return out.quantize_linear(out.add("Add", out.floats(partial), out.floats(summand)), x, label)


def _rounded(
    out: Writer,
    op: IntLinear,
    x: Codes,
    shape: Shape,
    gain: np.ndarray,
    zero_point: np.ndarray,
    label: Label,
) -> Codes:
    """The codes `y * gain / label.scale + zero_point`."""
    bias = op.bias * gain + (zero_point - label.zero_point) * label.scale
    sums = _sums(out, replace(op, scale=op.scale * gain, bias=bias), x, shape)
    if x.channels_first:
        return out.quantize_linear(sums, x, label)
    return _unflatten(out, out.quantize_linear(sums, replace(x, rank=2), label), x, shape, op)


def _sums(out: Writer, op: IntLinear, x: Codes, shape: Shape) -> str:
    """Conv on a channels-first input; else Gemm, the one matmul with a bias, on its rows."""
    op = IntLinear.of(op.linear, op.weights, op.scale, op.bias)  # The bias has moved.
    scale = (op.scale / x.label.scale).astype(np.float32)
    unit = scale * np.float32(x.label.scale)
    bias = _dequantized(out, np.rint(op.bias / unit.astype(np.float64)).astype(np.int32), unit, 0)
    if x.channels_first:
        weights = _dequantized(out, _outputs_first(op.weights), scale, 0)
        return out.add("Conv", out.floats(x), weights, bias, **_conv_attributes(op, shape))
    matrix = op.weights.reshape(op.weights.shape[-2:])
    rows = x if x.rank == 2 else out.reshaped(x, out.indices([-1, len(matrix)]), 2)
    return out.add("Gemm", out.floats(rows), _dequantized(out, matrix, scale, 1), bias)


def _unflatten(out: Writer, rows: Codes, x: Codes, shape: Shape, op: IntLinear) -> Codes:
    if x.rank == 2:
        return rows
    if shape.count(None) <= 1:
        lengths = out.indices([*(length or -1 for length in shape[:-1]), len(op.scale)])
    else:
        leading = out.add("Shape", out.floats(x), end=-1)
        lengths = out.add("Concat", leading, out.indices([len(op.scale)]), axis=0)
    return out.reshaped(rows, lengths, x.rank)


def _matmul(out: Writer, op: IntLinear, x: Codes | Real) -> Real:
    """Not Gemm on rows: OpenVINO misplaces the scales of a float Gemm that is reshaped."""
    scale = op.scale / x.label.scale if isinstance(x, Codes) else op.scale
    weights = _dequantized(out, op.weights.reshape(op.weights.shape[-2:]), scale, 1)
    return Real(out.add("MatMul", out.floats(x), weights), x.rank, offset=op.bias)


def _conv_integer(out: Writer, op: IntLinear, x: Codes, shape: Shape) -> Real:
    """For a result with no known range. Only uint8 weights run in every ONNX Runtime."""
    weights = out.constant(_outputs_first(op.weights).astype(np.int16) + MIDDLE_CODE, np.uint8)
    zero_points = (out.constant(code, np.uint8) for code in (x.label.zero_point, MIDDLE_CODE))
    sums = out.add("ConvInteger", x.name, weights, *zero_points, **_conv_attributes(op, shape))
    return Real(out.cast(sums, np.float32), x.rank, True, op.scale, op.bias)


def _weights_only(out: Writer, op: IntLinear, x: Real, shape: Shape) -> Real:
    x = out.laid_out(x, channels_first=op.linear.window is not None)
    if op.linear.window is None:
        return _matmul(out, op, x)
    if op.linear.kind == "transposed":
        kind, axis = "ConvTranspose", 1
        attributes = {**windows.transposed_attributes(op.window), "dilations": op.window.dilations}
    else:
        kind, axis, attributes = "Conv", 0, _conv_attributes(op, shape)
    weights = _dequantized(out, _outputs_first(op.weights).swapaxes(0, axis), op.scale, axis)
    return out.result(
        out.add(kind, out.settled(x), weights, out.constant(op.bias), **attributes), x
    )


def _embedding(out: Writer, op: IntLinear, x: Real) -> Real:
    """Gather comes first, so that only the rows used are made float."""
    tokens = out.cast(out.settled(out.laid_out(x, False)), np.int64)
    rows = out.cast(out.add("Gather", out.constant(op.weights.T, np.int8), tokens), np.float32)
    scales = out.add("Gather", out.constant(op.scale[:, None]), tokens)
    return Real(out.add("Mul", rows, scales), x.rank + 1)


def _conv_attributes(op: IntLinear, shape: Shape) -> dict[str, Any]:
    geometry = windows.attributes(op.window, shape)
    return {**geometry, "dilations": op.window.dilations, "group": op.linear.groups}


def _outputs_first(weights: np.ndarray) -> np.ndarray:
    return np.moveaxis(weights, (-1, -2), (0, 1))


def _dequantized(out: Writer, codes: np.ndarray, scale: np.ndarray, axis: int) -> str:
    stored, zeros = (out.constant(array, codes.dtype) for array in (codes, np.zeros(len(scale))))
    return out.add("DequantizeLinear", stored, out.constant(scale), zeros, axis=axis)
