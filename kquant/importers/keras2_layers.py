"""The Keras 3 counterpart of a Keras 2 layer."""

from typing import Any

import keras

from kquant.importers.tfmot_wrappers import is_a, name_of, plain_activation

_DROPPED = {
    "DepthwiseConv1D": ("groups", "kernel_regularizer", "kernel_constraint"),
    "DepthwiseConv2D": ("groups", "kernel_regularizer", "kernel_constraint"),
    "SeparableConv1D": ("groups", "kernel_regularizer", "kernel_constraint"),
    "SeparableConv2D": ("groups", "kernel_regularizer", "kernel_constraint"),
    "Conv1DTranspose": ("groups",),
    "Conv2DTranspose": ("groups",),
    "Conv3DTranspose": ("groups",),
    **{f"SpatialDropout{rank}D": ("noise_shape",) for rank in (1, 2, 3)},
    "Embedding": ("input_length",),
    "MultiHeadAttention": ("query_shape", "key_shape", "value_shape", "softmax_robust_masking"),
    "Softmax": ("robust_masking",),
}
"""Options that Keras 3 lacks, and that do not change what the layer computes at inference."""


@keras.saving.register_keras_serializable("kquant")
def keras2_hard_sigmoid(x: Any) -> Any:
    """Keras 3's has a slope of 1/6."""
    return keras.ops.clip(0.2 * x + 0.5, 0.0, 1.0)


def counterpart(old: Any) -> keras.Layer | None:
    """An unbuilt layer with the same settings; None for a function, which has no weights."""
    name = type(old).__name__
    is_stock = type(old).__module__.startswith("tf_keras.") and hasattr(keras.layers, name)
    if not is_stock or name in ("Lambda", "RandomCrop"):  # Keras 3 crops only in training.
        if old.weights:
            raise ValueError("it has weights, and Keras 3 has no such layer")
        return None
    dropped = (
        "batch_input_shape",
        "implementation",
        "rng_type",
        "trainable",
        *_DROPPED.get(name, ()),
    )
    config = {
        key: value
        for key, value in old.get_config().items()
        if key not in dropped and not key.endswith("_initializer")
    }
    config["name"] = name_of(old)
    config["dtype"] = old.dtype_policy.name if "float" in old.compute_dtype else None
    if config.pop("time_major", False):
        raise ValueError("Keras 3 has no time_major")
    for key in config.keys() & {"activation", "recurrent_activation"}:
        config[key] = _activation(getattr(old, key))
    if name == "LeakyReLU":
        config["negative_slope"] = float(config.pop("alpha"))
    if name == "ReLU":
        numbers = ("max_value", "negative_slope", "threshold")
        config.update({key: float(config[key]) for key in numbers if config[key] is not None})
    if name == "BatchNormalization":
        (config["axis"],) = config["axis"]
    if name == "Bidirectional":
        config["backward_layer"] = counterpart(old.backward_layer)
    if name in ("Bidirectional", "TimeDistributed"):
        config["layer"] = counterpart(old.layer)
    if name == "RNN":
        config["cell"] = counterpart(old.cell)
    layer = getattr(keras.layers, name)(**config)
    layer.trainable = old.trainable
    return layer


def _activation(function: Any) -> Any:
    function = plain_activation(function)
    if is_a(function, "tf_keras", "Layer"):
        return counterpart(function) or function
    package = getattr(function, "__module__", "").partition(".")[0]
    if package != "tf_keras":
        return function
    return keras2_hard_sigmoid if function.__name__ == "hard_sigmoid" else function.__name__
