"""Keras 2's layers that are only functions: `tf.*` calls, Lambdas and the like."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras import ops

from kquant.core import KQuantError
from kquant.importers.tfmot_wrappers import name_of


def _array(value: Any) -> Any:
    return value.numpy() if isinstance(value, tf.Tensor) else value


def _binary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, y: function(_array(x), _array(y))


def _mean(input_tensor: Any, axis: Any = None, keepdims: bool = False) -> Any:
    return ops.mean(input_tensor, axis, keepdims)


_KNOWN: dict[str, Callable[..., Any]] = {
    "__operators__.add": _binary(ops.add),
    "math.add": _binary(ops.add),
    "math.subtract": _binary(ops.subtract),
    "math.multiply": _binary(ops.multiply),
    "math.truediv": _binary(ops.divide),
    "math.divide": _binary(ops.divide),
    "math.reduce_mean": _mean,
    "math.sigmoid": ops.sigmoid,
    "nn.relu": lambda features: ops.relu(features),
    "nn.relu6": lambda features: ops.relu6(features),
    "concat": lambda values, axis: ops.concatenate(values, axis),
    "cast": lambda x, dtype: ops.cast(x, tf.as_dtype(dtype).name),
}
"""The `tf.*` functions that can join an int8 region, by the symbol that Keras 2 records."""


def replay(old: Any, args: Any, kwargs: dict[str, Any], outputs: Any) -> Any:
    """Call `old`, or its equal, on Keras 3 tensors. `outputs` are what it gave in Keras 2."""
    if known := _KNOWN.get(getattr(old, "symbol", "")):
        result = known(*args, **{key: value for key, value in kwargs.items() if key != "name"})
        # Its own name, such as "multiply_1", may be that of a Keras 2 layer.
        result._keras_history.operation.name = name_of(old)
        return result
    leaves = tf.nest.flatten((args, kwargs))
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, keras.KerasTensor)]
    constants = [None if i in places else leaf for i, leaf in enumerate(leaves)]
    layout = tf.nest.map_structure(lambda _: None, (args, kwargs))

    def run(tensors: list[tf.Tensor], training: Any) -> Any:
        given = dict(zip(places, tensors, strict=True))
        flat = [given.get(i, constant) for i, constant in enumerate(constants)]
        positional, named = tf.nest.pack_sequence_as(layout, flat)
        return tf.nest.flatten(old(*positional, **{"training": training, **named}))

    types = [(tuple(y.shape), y.dtype.name) for y in tf.nest.flatten(outputs)]
    name = name_of(old)
    return Keras2Function(run, types, name=name, autocast=False)([leaves[i] for i in places])


class Keras2Function(keras.Layer):
    """Runs Keras 2 code as it is, in float. It exports, but has no config to save."""

    def __init__(self, run: Callable[..., Any], types: list[Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._run, self._types = run, tuple(types)

    def call(self, inputs: list[tf.Tensor], training: bool | None = None) -> list[tf.Tensor]:
        return self._run(inputs, bool(training))

    def compute_output_spec(self, inputs: Any, training: Any = None) -> list[keras.KerasTensor]:
        return [keras.KerasTensor(shape, dtype) for shape, dtype in self._types]

    def get_config(self) -> dict[str, Any]:
        raise KQuantError(
            f"Layer {self.name!r} runs Keras 2 code, which a .keras file cannot hold. "
            "Keep the model with `save_weights`, or port that layer to Keras 3."
        )
