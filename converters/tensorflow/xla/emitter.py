"""Int8 layers and max pools, in the forms that XLA compiles to fast code."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np
import tensorflow as tf

from kquant.backend import float_ops
from kquant.converters.ir import IntLinear
from kquant.converters.tensorflow import portable
from kquant.converters.tensorflow.xla import kernels
from kquant.core import QMID, Graph, Node, ops

_MOST_TAPS = 81
"""Each tap of a depthwise conv or a pool is an op to compile."""


def is_supported(graph: Graph, node: Node) -> bool:
    op = node.op
    if graph.tensors[node.input].qparams is None:
        return False
    if isinstance(op, ops.Pool):
        return op.kind == "max" and math.prod(op.window.size) <= _MOST_TAPS
    return isinstance(op, IntLinear) and (
        op.linear.kind != "depthwise" or op.linear.fan_in <= _MOST_TAPS
    )


def emit(graph: Graph, node: Node, inputs: Sequence[tf.Tensor], weights: tf.Tensor) -> tf.Tensor:
    x, op, qparams = inputs[0], node.op, graph.qparams(node.input)
    if isinstance(op, ops.Pool):  # XLA's own cannot pad explicitly.
        if op.window.pads:
            x = kernels.computed_once(float_ops.pad(x, op.window, x.dtype.min))
        y = reduce(tf.maximum, _taps(x, op.window))
        return portable.stored_as(y, graph.tensors[node.output].dtype)
    if op.linear.pads:
        x = kernels.computed_once(portable.pad_quantized(x, op.window, qparams))
    weights = tf.reshape(weights, op.weights.shape)
    if op.linear.kind == "depthwise":
        sums = _depthwise(x, weights, op.window)
    else:
        x = portable.stored_as(x, "int8")
        groups = (tf.split(each, op.linear.groups, -1) for each in (x, weights))
        sums = tf.concat([_sums(op.linear, *group) for group in zip(*groups, strict=True)], -1)
    # In integers, or an exact zero could come out just below it, and a square root be NaN.
    sums += op.zero_point_sums(qparams, QMID * (x.dtype == tf.int8)).astype(np.int32)
    y = tf.cast(sums, tf.float32) * op.scale + op.bias
    return portable.finished(graph, node, y, inputs[1:])


def _sums(linear: ops.Linear, x: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    if linear.window and linear.window.size != (1, 1):
        return kernels.conv(x, weights, linear.window)
    if linear.window:
        (x,) = _taps(x, linear.window)
    matrix = tf.reshape(weights, weights.shape[-2:])
    sums = tf.matmul(tf.reshape(x, (-1, matrix.shape[0])), matrix, output_type=tf.int32)
    return portable.unflattened(sums, x)


def _depthwise(x: tf.Tensor, weights: tf.Tensor, window: ops.Window) -> tf.Tensor:
    """XLA's own is far slower. These products fuse with all that follows."""
    rows = kernels.computed_once(tf.cast(tf.reshape(weights, (-1, weights.shape[-1])), tf.int32))
    taps = zip(_taps(x, window), tf.unstack(rows), strict=True)
    return reduce(tf.add, (tf.cast(tap, tf.int32) * row for tap, row in taps))


def _taps(x: tf.Tensor, window: ops.Window) -> Iterator[tf.Tensor]:
    """For each place in the window, the element of the padded `x` that it covers at each output."""
    for place in np.ndindex(window.size):
        axes = zip(
            np.multiply(place, window.dilations).tolist(), window.spans, window.strides, strict=True
        )
        yield x[:, *(slice(at, at + 1 - span or None, stride) for at, span, stride in axes)]
