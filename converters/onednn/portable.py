"""Any node of the integer graph as ordinary TensorFlow ops, which are right on every CPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from kquant import float_ops, ops
from kquant.converters.ir import Dequantize, IntLinear, Quantize
from kquant.graph import Graph, Node
from kquant.numerics import MAX_CODE, MIDDLE_CODE, Grid

_ROUNDER = 1.5 * 2.0**23
"""Adding it rounds a float, ties to even, and leaves the integer in the lowest bits.
That is twice as fast as rounding and converting."""

_MOST_SLABS = 14
"""XLA vectorizes an integer sum only if it is short."""


@dataclass(frozen=True)
class WindowPad:
    """A conv's padding, done beforehand because the kernel can only pad with code 0."""

    window: ops.Window


def emit(
    graph: Graph, node: Node, inputs: Sequence[tf.Tensor], weights: tf.Tensor | None = None
) -> list[tf.Tensor]:
    """Codes come in as uint8, or as int8 less 128, and go out in their tensor's dtype."""
    x, op = inputs[0], node.op
    grid, output = graph.tensors[node.input].grid, graph.tensors[node.output]
    match op:
        case Quantize():
            return [quantize(x, graph.grid(node.output), output.dtype)]
        case Dequantize() if grid:
            return [centred(x, grid) * _shortest(grid.scale)]
        case ops.GlobalMean() if grid:  # See `lowering.average_codes`.
            return [(_mean_of_codes(x, op) - stored_zero_point(grid, x.dtype)) * grid.scale]
        case IntLinear():
            return [_int_linear(graph, node, inputs, weights)]
        case ops.Pad() if grid:
            return [pad_codes(x, op.amounts, grid)]
        case WindowPad() if grid:
            return [pad_codes(x, padding_amounts(op.window, x), grid)]
        case ops.Pool(kind="max") if grid:
            return [max_pool(x, op.window)]
        case ops.Pool() if grid:
            (mean,) = float_ops.evaluate(op, [tf.cast(x, tf.float32)])
            return [tf.cast(tf.math.rint(mean), x.dtype)]
    return float_ops.evaluate(op, inputs)


def stored_zero_point(grid: Grid, dtype: tf.DType | str) -> np.ndarray:
    is_signed = tf.as_dtype(dtype) in (tf.int8, tf.qint8)
    return grid.zero_point - (MIDDLE_CODE if is_signed else 0)


def centred(codes: tf.Tensor, grid: Grid) -> tf.Tensor:
    """`codes - zero_point`, in float."""
    zero_point, x = stored_zero_point(grid, codes.dtype), tf.cast(codes, tf.float32)
    return x - _shortest(zero_point) if zero_point.any() else x


def quantize(x: tf.Tensor, grid: Grid, dtype: str) -> tf.Tensor:
    zero_point, lowest = stored_zero_point(grid, dtype), tf.as_dtype(dtype).min
    steps = x * _shortest(1 / grid.scale)
    if zero_point.any():
        steps += _shortest(zero_point)
    steps = tf.minimum(tf.maximum(steps, float(lowest)), lowest + MAX_CODE)
    return tf.cast(tf.bitcast(steps + _ROUNDER, tf.int32), dtype)


def pad_codes(x: tf.Tensor, amounts: ops.Amounts, grid: Grid) -> tf.Tensor:
    zero_point = stored_zero_point(grid, x.dtype).astype(x.dtype.name)
    paddings = [(0, 0), *amounts, (0, 0)]
    if grid.has_one_zero_point:
        return tf.pad(x, paddings, constant_values=zero_point[0])
    return tf.pad(x - zero_point, paddings) + zero_point  # Wraps around and back.


def padding_amounts(window: ops.Window, x: tf.Tensor) -> Any:
    """The window's padding, as tensors where it depends on a size known only at run time."""
    if (amounts := window.amounts(tuple(x.shape[1:3]))) is not None:
        return amounts
    total = tf.maximum(window.spans - ((tf.shape(x)[1:3] - 1) % window.strides + 1), 0)
    return [(total[axis] // 2, total[axis] - total[axis] // 2) for axis in range(2)]


def max_pool(x: tf.Tensor, window: ops.Window) -> tf.Tensor:
    padding = "SAME" if window.padding == "same" else [(0, 0), *window.padding, (0, 0)]
    return tf.nn.max_pool2d(x, window.size, window.strides, padding if window.pads else "VALID")


def _mean_of_codes(x: tf.Tensor, op: ops.GlobalMean) -> tf.Tensor:
    """A few slabs are added as integers first, which spares a float copy of the whole map."""
    slabs = 1
    if x.shape[1:].is_fully_defined():
        slabs = max(count for count in range(1, _MOST_SLABS + 1) if x.shape[1] % count == 0)
        x = tf.reshape(x, (-1, slabs, x.shape[1] // slabs, *x.shape[2:]))
        x = tf.reduce_sum(tf.cast(x, tf.int32), 1)
    return float_ops.evaluate(op, [tf.cast(x, tf.float32)])[0] / slabs


def _int_linear(
    graph: Graph, node: Node, inputs: Sequence[tf.Tensor], weights: tf.Tensor
) -> tf.Tensor:
    op, grid, output = node.op, graph.tensors[node.input].grid, graph.tensors[node.output]
    if op.linear.kind == "embedding":  # Stored one token a row, and only the rows used are read.
        tokens = tf.cast(inputs[0], tf.int32)
        tokens = tf.where(tokens < 0, tokens + len(op.scale), tokens)
        rows = tf.cast(tf.gather(weights, tokens), tf.float32)
        return rows * tf.gather(op.scale[:, None], tokens)
    kernel = tf.reshape(tf.cast(weights, tf.float32), op.weights.shape)
    x = centred(inputs[0], grid) if grid else inputs[0]
    if grid:  # Whole numbers, so the sums are as exact as the kernels' own.
        y = float_ops.linear(op.linear, x, kernel) * op.scale + op.bias
    elif op.input_scale is not None:  # A pointwise layer on one vector a sample.
        matrix = tf.reshape(kernel / op.input_scale * op.scale, (-1, len(op.scale)))
        y = tf.nn.bias_add(tf.matmul(tf.reshape(x, (-1, matrix.shape[0])), matrix), op.bias)
        y = tf.reshape(y, (-1, *output.shape[1:]))
    else:  # Grappler scales the weights once, and fuses the bias.
        y = tf.nn.bias_add(float_ops.linear(op.linear, x, kernel * op.scale), op.bias)
    if len(inputs) > 1:
        summand = graph.grid(node.inputs[1])
        y += centred(inputs[1], summand) * _shortest(summand.scale)
    if output.grid:  # Saturation is the relu.
        return quantize(y, output.grid, output.dtype)
    return tf.nn.relu(y) if op.relu else y


def _shortest(vector: np.ndarray) -> np.ndarray:
    """A scalar where the channels agree: smaller to store and quicker to apply."""
    return vector[0] if np.all(vector == vector[0]) else vector
