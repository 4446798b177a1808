"""Layers that hold the variables which calibration and training decide."""

from types import SimpleNamespace
from typing import Any

import keras
import tensorflow as tf


class StatefulLayer(keras.Layer):
    """A layer that computes in float32 under any dtype policy."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32", "autocast": False})
        self.state = SimpleNamespace(variables=[])  # Its own, out of Keras's sight.

    def add_state(
        self,
        name: str,
        shape: tuple[int, ...] = (),
        value: float = 0.0,
        dtype: str = "float32",
        trainable: bool = False,
    ) -> keras.Variable:
        """A variable for what calibration or training decides: checkpoints restore nothing else.

        Files store it under `name`. One that lacks it loads as zero, so a new variable's zero
        must stand for how kquant behaved without it.
        """
        initializer = keras.initializers.Constant(value) if value else "zeros"
        # Replicas compute equal values, so each may write its own copy with no exchange.
        variable = self.add_weight(
            shape, initializer, dtype, trainable=trainable, aggregation="none", name=name
        )
        self.state.variables.append(variable)
        return variable


def is_set(flag: keras.Variable) -> tf.Tensor:
    return tf.convert_to_tensor(flag) > 0
