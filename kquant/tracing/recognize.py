"""Says what one recorded Keras call is: known ops, or a float fallback with a reason."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from kquant.backend.calls import KerasCall, with_mask
from kquant.backend.keras_internals import RecordedCall
from kquant.core import Tensor, ops
from kquant.tracing.attention import AttentionCore
from kquant.tracing.linear import Stage, is_stock, linear_stages
from kquant.tracing.weightless import stock_name, weightless_call

_TRAINING_ONLY = (
    layers.Dropout,
    layers.SpatialDropout1D,
    layers.SpatialDropout2D,
    layers.GaussianNoise,
    layers.GaussianDropout,
    layers.AlphaDropout,
    layers.ActivityRegularization,
    layers.Identity,
)

_LOOKUPS = (layers.IntegerLookup, layers.StringLookup, layers.TextVectorization)

_MASK_READERS = (layers.BatchNormalization, layers.GlobalAveragePooling1D, layers.Multiply)

_POINTWISE = {
    *("Activation", "ReLU", "LeakyReLU", "ELU", "Relu", "Relu6", "LeakyRelu", "Elu", "Selu"),
    *("Silu", "HardSilu", "Sigmoid", "HardSigmoid", "Gelu", "Tanh", "Softplus", "Erf"),
    *("Clip", "Minimum", "Maximum", "Negative", "Square", "Sqrt", "Rsqrt", "Abs", "Exp", "Power"),
    *("Add", "Subtract", "Multiply", "Divide", "TrueDivide"),
}

_LIGHT = {
    *_POINTWISE,
    *("PReLU", "Average", "Softmax", "Cast", "Where", "Mean", "Sum", "Variance"),
    *("LayerNormalization", "GroupNormalization", "RMSNormalization", "UnitNormalization"),
    *("Einsum", "Matmul", "DotProductAttention"),
}


def tensor_type(tensor: keras.KerasTensor) -> Tensor:
    dtype = "float32" if tensor.dtype in ("float16", "bfloat16") else tensor.dtype
    return Tensor(tuple(tensor.shape), dtype)


def is_no_op(call: RecordedCall) -> bool:
    """Keras leaves conversions between equal types wherever one model calls another."""
    is_conversion = stock_name(call.operation) in ("Cast", "ConvertToTensor")
    return is_conversion and tensor_type(call.tensors[0]) == tensor_type(call.outputs[0])


def known_stages(call: RecordedCall) -> list[Stage] | None:
    """The nodes of a call that kquant understands. The first reads the call's tensors."""
    operation = call.operation
    if len(call.outputs) != 1:
        return None
    inputs, y = [tensor_type(tensor) for tensor in data_inputs(call)], tensor_type(call.outputs[0])
    if y.dtype != "float32":
        return None
    if (is_stock(operation, *_TRAINING_ONLY) or is_linear_activation(operation)) and inputs[0] == y:
        return [(keras_call(call, ops.Identity(), masked=False), y)]
    if stages := linear_stages(operation, inputs[0], y):
        activation = getattr(operation, "activation", None)
        if activation not in (None, keras.activations.linear):
            stages.append((_activation_call(operation, activation), y))
    elif weightless := weightless_call(call, inputs, y):
        stages = [(weightless, y)]
    if stages and getattr(operation, "activity_regularizer", None):
        stages.append((activity_loss(operation), y))
    return stages


def is_linear_activation(operation: Any) -> bool:
    return (
        is_stock(operation, layers.Activation) and operation.activation is keras.activations.linear
    )


def data_inputs(call: RecordedCall) -> list[keras.KerasTensor]:
    """The call's tensors, less any that Keras passed as the `mask` argument."""
    masks = keras.tree.flatten(call.kwargs.get("mask"))
    return [tensor for tensor in call.tensors if not any(tensor is mask for mask in masks)]


def obstacle(call: RecordedCall) -> str | None:
    """Why a call stays as it is, whatever its class."""
    operation = call.operation
    if getattr(operation, "data_format", None) == "channels_first":
        return "channels_first has no int8 kernels; build the model channels_last"
    if getattr(operation, "quantization_mode", None):
        return "already quantized by Keras"
    is_masked = any(mask is not None for mask in call.masks) or data_inputs(call) != call.tensors
    if is_masked and isinstance(operation, _MASK_READERS):
        return "its result depends on a mask"
    return None


def fallback_call(
    call: RecordedCall, reason: str | None = None, is_block: bool = False
) -> KerasCall:
    """The call as Keras would make it. It reads the call's tensors, then their masks."""
    operation, name = call.operation, stock_name(call.operation)
    if isinstance(operation, AttentionCore):
        op = ops.FloatFallback("attention's products have no int8 kernel", is_light=True)
        return keras_call(call, op, masked=True)
    function = operation.activation if name == "Activation" else type(operation)
    reason = (
        reason or _wrong_dtype(call) or f"no int8 kernel for {getattr(function, '__name__', name)}"
    )
    constants = (a for a in keras.tree.flatten(call.args) if not isinstance(a, keras.KerasTensor))
    has_matrix = any(len(getattr(constant, "shape", ())) > 1 for constant in constants)
    is_float = tensor_type(call.outputs[0]).dtype == "float32"
    is_softmax = name == "Softmax" or function is keras.activations.softmax
    kind: Any = "block" if is_block else "softmax" if is_softmax else None
    kind = "split" if name == "Split" and is_float else kind
    work = sum(math.prod(v.shape) for v in getattr(operation, "weights", ()) if "kernel" in v.name)
    op = ops.FloatFallback(reason, kind, name in _LIGHT and is_float and not has_matrix, work)
    if name == "UpSampling2D" and not obstacle(call) and None in call.tensors[0].shape[1:3]:
        return _upsampling_call(op, operation)
    made = keras_call(call, op, masked=True)
    return PureCall(**vars(made)) if _is_pure(operation) and not made.variables else made


class PureCall(KerasCall):
    """A call with no state and no training behaviour, which may turn out to be an activation."""


def _is_pure(operation: Any) -> bool:
    if type(operation) is layers.Lambda:
        return "training" not in inspect.signature(operation.function).parameters
    return stock_name(operation) in _POINTWISE


def _upsampling_call(op: ops.FloatFallback, layer: layers.UpSampling2D) -> KerasCall:
    """Keras checks the new size in Python, which fails in a graph where that is a tensor."""

    def run(inputs: Sequence[tf.Tensor], training: Any) -> tf.Tensor:
        size = tf.shape(inputs[0])[1:3] * layer.size
        return tf.image.resize(inputs[0], size, layer.interpolation)

    return KerasCall(op, layer, run)


def _wrong_dtype(call: RecordedCall) -> str | None:
    """For a conv or dense layer, which would otherwise seem to have no int8 kernel."""
    dtype = tensor_type(call.tensors[0]).dtype
    if dtype != "float32" and hasattr(call.operation, "kernel"):
        return f"its input is {dtype}; declare or cast it as float32"
    return None


def keras_call(call: RecordedCall, op: Any, masked: bool) -> KerasCall:
    operation = call.operation
    layer = operation if isinstance(operation, keras.Layer) else None
    tensors = call.tensors if masked else data_inputs(call)
    masks = call.masks if masked else [None] * len(tensors)
    # A lookup layer declares its one-hot or count vectors as float, and returns integers.
    is_encoder = is_stock(operation, *_LOOKUPS) and tensor_type(call.outputs[0]).dtype == "float32"

    def run(inputs: Sequence[tf.Tensor], training: Any) -> Any:
        mask_values = iter(inputs[len(tensors) :])
        values = {
            id(tensor): value if mask is None else with_mask(value, next(mask_values))
            for tensor, mask, value in zip(tensors, masks, inputs, strict=False)
        }
        args, kwargs = call.filled(lambda tensor: values.get(id(tensor)))
        if layer is not None and kwargs.get("training") is not False:
            kwargs["training"] = training
        result = operation(*args, **kwargs)
        return tf.cast(result, tf.float32) if is_encoder else result

    leaves = keras.tree.flatten((call.args, call.kwargs))
    return KerasCall(op, layer, run, tuple(v for v in leaves if isinstance(v, keras.Variable)))


def _activation_call(layer: keras.Layer, activation: Any) -> KerasCall:
    name = getattr(activation, "__name__", type(activation).__name__)
    is_light = getattr(activation, "__module__", "").startswith("keras.src.activations")
    kind: Any = "softmax" if activation is keras.activations.softmax else None
    op = ops.FloatFallback(f"no int8 kernel for {name}", kind, is_light)
    call = KerasCall if getattr(activation, "variables", None) else PureCall
    return call(op, layer, lambda inputs, _: activation(inputs[0]))


def activity_loss(layer: keras.Layer) -> KerasCall:
    """The layer's activity regularizer, which Keras would apply in `__call__`."""

    def run(inputs: Sequence[tf.Tensor], training: Any) -> tf.Tensor:
        (x,) = inputs
        layer.add_loss(layer.activity_regularizer(x) / tf.cast(tf.shape(x)[0], x.dtype))
        return x

    return KerasCall(ops.Identity(), layer, run)
