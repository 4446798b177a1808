"""Layers with int8 weights and a float result.

No int8 operator writes floats. But given floats and int8 weights, LiteRT's hybrid kernels quantize
each sample or row, multiply in int8 and write floats. Two more input channels, which hold the ends
of the range and have no weight, pin the qparams that they choose to the graph's.
"""

from dataclasses import replace

import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema

from kquant.backend import float_ops
from kquant.converters.ir import IntLinear
from kquant.converters.litert import kernels
from kquant.converters.litert.flatbuffer import File, Value, constant
from kquant.converters.litert.kernels import QTensor
from kquant.core import QMAX, QMID, ops

Ends = tuple[float, float]

_FINEST_SCALE = 1e-30
"""A dead channel's scale must stay a normal float32."""


def float_linear(file: File, op: IntLinear, source: QTensor | Value, y: Value) -> None:
    """Write `y`, without the relu. A dynamic `source` fits int8, and is not yet rounded."""
    ends: Ends | None
    if isinstance(source, QTensor):
        op, x, ends = _dequantized(file, op, source)
    else:
        x, ends = source, (-QMID, QMID - 1) if op.is_dynamic else None

    def look_up(tokens: tf.Tensor) -> list[tf.Tensor]:
        return [float_ops.look_up(op.weights.T, op.scale, tokens)]

    def convolve(x: tf.Tensor, outputs_first: tf.Tensor) -> list[tf.Tensor]:
        kernel = tf.transpose(outputs_first, [*range(1, op.weights.ndim), 0])
        return [float_ops.linear(op.linear, x, kernel) + op.bias]

    if op.linear.kind == "embedding":
        file.defer(y.name, ops.FloatFallback("embedding", function=look_up), [x], [y])
        return
    is_hybrid = ends is not None and op.linear.groups == 1  # Only those have such kernels.
    if ends and is_hybrid:
        op, x = _pinned(file, op, x, ends)
    weights = kernels.kernel(y.name, op, np.maximum(op.scale, _FINEST_SCALE))
    if not is_hybrid:
        weights = file.add("DEQUANTIZE", [weights], Value(weights.name, weights.dims, "float32"))
    if op.linear.kind == "transposed" or op.weights.ndim == 3:
        file.defer(y.name, ops.FloatFallback("conv", function=convolve), [x, weights], [y])
    else:
        kernels.apply_kernel(file, op, x, weights, constant(y.name, op.bias, "float32"), y)


def _dequantized(file: File, op: IntLinear, x: QTensor) -> tuple[IntLinear, Value, Ends]:
    """`x` as floats by its declared qparams, the layer for those, and their lowest and highest."""
    x = kernels.with_true_zero(file, x) if op.linear.pads else x
    scale, zero_point = x.declared
    _, bias = op.requantization(x.qparams, zero_point, None, 0)
    floats = file.add("DEQUANTIZE", [x.value], Value(x.value.name, x.shape, "float32"))
    ends = -zero_point * scale, (QMAX - zero_point) * scale
    return replace(op, scale=op.scale / scale, bias=bias), floats, ends


def _pinned(file: File, op: IntLinear, x: Value, ends: Ends) -> tuple[IntLinear, Value]:
    shape = (*x.dims[:-1], op.weights.shape[-2] + 2)
    amounts = constant("paddings", [*[(0, 0)] * (len(shape) - 1), (0, 2)], "int32")
    x = file.add("PAD", [x, amounts], Value(x.name, shape, "float32"))
    pins = constant("range", [*[0] * op.weights.shape[-2], *ends], "float32")
    x = file.add("ADD", [x, pins], Value(x.name, shape, "float32"), schema.AddOptionsT())
    return op.with_weights(np.insert(op.weights, [op.weights.shape[-2]] * 2, 0, axis=-2)), x
