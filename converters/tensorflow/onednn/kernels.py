"""TensorFlow's fused int8 ops, and XLA's barrier. They have no public Python wrappers.

Every range passed to the kernels makes a scale of 1, apart from the weights' and the residual's:
they compute `saturate(rint(relu(sums * multiplier + bias + residual * residual_scale)))`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kquant.core import ops

AttrValue = tf.compat.v1.AttrValue

CONV, DEPTHWISE, MATMUL = (
    "_FusedQuantizedConv2D",
    "_FusedQuantizedDepthwiseConv2D",
    "_QuantizedMatMul",
)

MATMUL_ACTIVATIONS = {
    "relu": "Relu",
    "relu6": "Relu6",
    "elu": "Elu",
    "tanh": "Tanh",
    "sigmoid": "Sigmoid",
    "gelu": "GeluExact",
    "gelu_tanh": "GeluApproximate",
}

_QMAX = {tf.quint8: 255.0, tf.qint8: 127.0}


def sums_are_exact() -> tf.Tensor:
    """Whether this CPU adds products in 32 bits. Without VNNI, pairs saturate at 16."""
    x = tf.constant(np.full((1, 1, 1, 16), 255, np.uint8), tf.quint8)
    weights = tf.constant(np.full((1, 1, 16, 1), 127, np.int8), tf.qint8)
    unit = _unit_range(tf.qint8)
    attributes = _conv_attributes(ops.Window.pointwise(2), x.dtype, tf.qint32, [])
    sums = _create(CONV, [x, weights, *_unit_range(x.dtype), *unit], tf.qint32, attributes, "probe")
    return tf.equal(tf.reshape(tf.bitcast(sums, tf.int32), []), 16 * 255 * 127)


def conv(
    x: tf.Tensor,
    weights: tf.Tensor,
    linear: ops.Linear,
    multiplier: np.ndarray,
    bias: np.ndarray,
    out_type: tf.DType,
    relu: bool,
    residual: tuple[tf.Tensor, float] | None = None,
) -> tf.Tensor:
    """A conv with 8-bit or qint32 output. It overwrites the residual, so it must own it."""
    assert linear.window is not None
    inputs = [x, weights, tf.constant(bias, tf.float32)]
    ranges = [*_unit_range(x.dtype), *_weight_range(multiplier)]
    fused = ["BiasAdd"]
    if residual:
        # A signed residual is clipped at 127, and a signed output aborts the process.
        assert residual[0].dtype == out_type == tf.quint8
        inputs.append(residual[0])
        ranges += _unit_range(tf.quint8, residual[1])
        fused.append("Sum")
    if relu or residual:  # There is no Sum without Relu; on uint8 it changes nothing.
        fused.append("Relu")
    if out_type != tf.qint32:
        ranges += _unit_range(out_type)
        fused.append("Requantize")
    attributes = _conv_attributes(linear.window, x.dtype, out_type, fused)
    op = DEPTHWISE if linear.kind == "depthwise" else CONV
    return _create(op, inputs + ranges, out_type, attributes, "conv")


def matmul(
    x: tf.Tensor,
    weights: tf.Tensor,
    multiplier: np.ndarray,
    bias: np.ndarray,
    out_type: tf.DType,
    activation: str | None,
) -> tf.Tensor:
    """A product of two matrices, with 8-bit or float output."""
    inputs = [x, weights, tf.constant(bias, tf.float32)]
    inputs += [*_unit_range(x.dtype), *_weight_range(multiplier)]
    fused = ["BiasAdd", *([MATMUL_ACTIVATIONS[activation]] if activation else [])]
    if out_type == tf.float32:
        fused.append("Dequantize")
    else:
        inputs += _unit_range(out_type)
        fused.append("Requantize")
    attributes = {
        "T1": x.dtype,
        "T2": tf.qint8,
        "Tbias": tf.float32,
        "Tout": out_type,
        "U": tf.float32,
        "fused_ops": fused,
    }
    return _create(MATMUL, inputs, out_type, attributes, "matmul")


def pool(x: tf.Tensor, op: ops.Pool) -> tf.Tensor:
    kernel = tf.raw_ops.QuantizedMaxPool if op.kind == "max" else tf.raw_ops.QuantizedAvgPool
    geometry = {"ksize": [1, *op.window.size, 1], "strides": [1, *op.window.strides, 1]}
    padding = _padding_attributes(op.window)
    return kernel(input=x, min_input=0.0, max_input=1.0, **geometry, **padding)[0]


def quantize(x: tf.Tensor, scale: float, out_type: tf.DType) -> tf.Tensor:
    # oneDNN divides a signed range by 127.5 and the plain kernel by 127; these ends suit both.
    low, high = (-127.5, 127) if out_type == tf.qint8 else (0, 255)
    return tf.raw_ops.QuantizeV2(
        input=x,
        min_range=low * scale,
        max_range=high * scale,
        T=out_type,
        mode="SCALED",
        round_mode="HALF_TO_EVEN",
        ensure_minimum_range=0.0,
    ).output


def computed_once(x: tf.Tensor) -> tf.Tensor:
    """Makes XLA keep `x` in memory. Otherwise each of its readers would compute it again."""
    graph = tf.compat.v1.get_default_graph()
    attributes = {"T": _attribute([x.dtype])}
    return graph.create_op("XlaOptimizationBarrier", [x], attrs=attributes).outputs[0]


def _unit_range(dtype: tf.DType, scale: float = 1.0) -> list[tf.Tensor]:
    largest = _QMAX[dtype] * scale
    return [tf.constant(0.0 if dtype == tf.quint8 else -largest), tf.constant(largest)]


def _weight_range(multiplier: np.ndarray) -> list[tf.Tensor]:
    # Only the larger magnitude counts, so one constant serves as both ends. It must be a
    # constant: the kernels cache their set-up by its address.
    return [tf.constant(multiplier * 127.0, tf.float32)] * 2


def _conv_attributes(
    window: ops.Window, in_type: tf.DType, out_type: tf.DType, fused: list[str]
) -> dict[str, Any]:
    attributes = {
        "Tinput": in_type,
        "Tfilter": tf.qint8,
        "Tbias": tf.float32,
        "Tsummand": out_type,
        "out_type": out_type,
        "fused_ops": fused,
        "strides": [1, *window.strides, 1],
        "dilations": [1, *window.dilations, 1],
    }
    return attributes | _padding_attributes(window)


def _padding_attributes(window: ops.Window) -> dict[str, Any]:
    if window.padding == "same":
        return {"padding": "SAME"}
    if not window.pads:
        return {"padding": "VALID"}
    return {"padding": "EXPLICIT", "explicit_paddings": [0, 0, *sum(window.padding, ()), 0, 0]}


def _create(
    op: str, inputs: Sequence[tf.Tensor], out_type: tf.DType, attributes: dict[str, Any], name: str
) -> tf.Tensor:
    attributes = {
        **attributes,
        "Thost_inputs": [value.dtype for value in inputs],
        "Thost_outputs": [out_type] + [tf.float32] * (0 if out_type == tf.float32 else 2),
        "Tdevice_inputs": [],
        "Tdevice_outputs": [],
    }
    encoded = {key: _attribute(value) for key, value in attributes.items()}
    graph = tf.compat.v1.get_default_graph()
    return graph.create_op(op, list(inputs), attrs=encoded, name=name).outputs[0]


def _attribute(value: Any) -> Any:
    match value:
        case tf.DType():
            return AttrValue(type=value.as_datatype_enum)
        case str():
            return AttrValue(s=value.encode())
        case [tf.DType(), *_]:
            return AttrValue(list={"type": [item.as_datatype_enum for item in value]})
        case [str(), *_]:
            return AttrValue(list={"s": [item.encode() for item in value]})
    return AttrValue(list={"i": value})
