"""Layers with int8 weights whose input is float: weights-only, dynamic, and embeddings."""

import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema

from kquant import float_ops
from kquant.converters.ir import IntLinear
from kquant.converters.litert import kernels
from kquant.converters.litert.flatbuffer import File, Value, constant
from kquant.converters.litert.splice import Piece

_FINEST_SCALE = 1e-30
"""A dead channel's scale must stay a normal float32."""


def float_linear(file: File, op: IntLinear, x: Value, y: Value, is_dynamic: bool) -> list[Piece]:
    """Write `y`, without the summand or the relu. What is left for the converter comes back.

    If `is_dynamic`, `x` is scaled to fit int8, and the kernel rounds it to whole numbers.
    """
    if op.linear.kind == "embedding":
        return [Piece(y.name, lambda tokens: [_look_up(op, tokens)], [x], [y])]
    is_builtin = op.linear.kind != "transposed" and op.weights.ndim != 3
    if is_dynamic:
        op, x = _pinned(file, op, x)
    weights = kernels.kernel(y.name, op, np.maximum(op.scale, _FINEST_SCALE))
    if not is_dynamic:
        weights = file.add("DEQUANTIZE", [weights], Value(weights.name, weights.dims, "float32"))
    if is_builtin:
        kernels.apply_kernel(file, op, x, weights, constant(y.name, op.bias, "float32"), y)
        return []

    def function(x: tf.Tensor, outputs_first: tf.Tensor) -> list[tf.Tensor]:
        kernel = tf.transpose(outputs_first, [*range(1, op.weights.ndim), 0])
        return [float_ops.linear(op.linear, x, kernel) + op.bias]

    return [Piece(y.name, function, [x, weights], [y])]


def _pinned(file: File, op: IntLinear, x: Value) -> tuple[IntLinear, Value]:
    """Given floats and int8 weights, LiteRT's kernels fit a grid to each sample or row.

    Two more channels, which hold int8's ends and have no weight, make that grid the graph's.
    """
    shape = (*x.dims[:-1], op.weights.shape[-2] + 2)
    amounts = constant("paddings", [*[(0, 0)] * (len(shape) - 1), (0, 2)], "int32")
    x = file.add("PAD", [x, amounts], Value(x.name, shape, "float32"))
    ends = constant("int8_ends", [*[0] * op.weights.shape[-2], -128, 127], "float32")
    x = file.add("ADD", [x, ends], Value(x.name, shape, "float32"), schema.AddOptionsT())
    return op.with_weights(np.insert(op.weights, [op.weights.shape[-2]] * 2, 0, axis=-2)), x


def _look_up(op: IntLinear, tokens: tf.Tensor) -> tf.Tensor:
    tokens = tf.cast(tokens, tf.int32)
    tokens = tf.where(tokens < 0, tokens + len(op.scale), tokens)
    rows = tf.cast(tf.gather(op.weights.T, tokens), tf.float32)
    return rows * tf.gather(op.scale[:, None], tokens)
