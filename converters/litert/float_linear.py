"""Layers with int8 weights whose input is float: weights-only, dynamic, and embeddings."""

import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema

from kquant.backend import float_ops
from kquant.converters.ir import IntLinear
from kquant.converters.litert import kernels
from kquant.converters.litert.flatbuffer import File, Value, constant
from kquant.core import ops

_FINEST_SCALE = 1e-30
"""A dead channel's scale must stay a normal float32."""


def float_linear(file: File, op: IntLinear, x: Value, y: Value) -> None:
    """Write `y`, without the relu. A dynamic `x` is scaled to fit int8, and not yet rounded."""

    def look_up(tokens: tf.Tensor) -> list[tf.Tensor]:
        return [float_ops.look_up(op.weights.T, op.scale, tokens)]

    def convolve(x: tf.Tensor, outputs_first: tf.Tensor) -> list[tf.Tensor]:
        kernel = tf.transpose(outputs_first, [*range(1, op.weights.ndim), 0])
        return [float_ops.linear(op.linear, x, kernel) + op.bias]

    if op.linear.kind == "embedding":
        file.defer(y.name, ops.FloatFallback("embedding", function=look_up), [x], [y])
        return
    is_dynamic = op.is_dynamic and op.linear.groups == 1  # Only those have hybrid kernels.
    if is_dynamic:
        op, x = _pinned(file, op, x)
    weights = kernels.kernel(y.name, op, np.maximum(op.scale, _FINEST_SCALE))
    if not is_dynamic:
        weights = file.add("DEQUANTIZE", [weights], Value(weights.name, weights.dims, "float32"))
    if op.linear.kind == "transposed" or op.weights.ndim == 3:
        file.defer(y.name, ops.FloatFallback("conv", function=convolve), [x, weights], [y])
    else:
        kernels.apply_kernel(file, op, x, weights, constant(y.name, op.bias, "float32"), y)


def _pinned(file: File, op: IntLinear, x: Value) -> tuple[IntLinear, Value]:
    """Given floats and int8 weights, LiteRT's kernels fit qparams to each sample or row.

    Two more channels, which hold int8's ends and have no weight, make those the graph's.
    """
    shape = (*x.dims[:-1], op.weights.shape[-2] + 2)
    amounts = constant("paddings", [*[(0, 0)] * (len(shape) - 1), (0, 2)], "int32")
    x = file.add("PAD", [x, amounts], Value(x.name, shape, "float32"))
    ends = constant("int8_ends", [*[0] * op.weights.shape[-2], -128, 127], "float32")
    x = file.add("ADD", [x, ends], Value(x.name, shape, "float32"), schema.AddOptionsT())
    return op.with_weights(np.insert(op.weights, [op.weights.shape[-2]] * 2, 0, axis=-2)), x
