"""Variables that calibration and training decide, and how replicas agree on them."""

from typing import Any

import keras
import tensorflow as tf


class StatefulLayer(keras.Layer):
    """A layer that computes in float32 under any dtype policy."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32", "autocast": False})

    def add_state(
        self, name: str, shape: tuple[int, ...] = (), value: float = 0.0, dtype: str = "float32"
    ) -> keras.Variable:
        """A variable that no optimizer touches. Checkpoints restore variables, never configs."""
        initializer = keras.initializers.Constant(value) if value else "zeros"
        # Replicas compute equal values, so each may write its own copy with no exchange.
        return self.add_weight(
            shape, initializer, dtype, trainable=False, aggregation="none", name=name
        )


def is_set(flag: keras.Variable) -> tf.Tensor:
    return tf.convert_to_tensor(flag) > 0


def is_replicated() -> bool:
    context = tf.distribute.get_replica_context()
    return context is not None and context.num_replicas_in_sync > 1


def widest_of_replicas(ranges: tf.Tensor) -> tf.Tensor:
    """The lowest lows and highest highs that any replica saw."""
    if not is_replicated():
        return ranges
    every = tf.distribute.get_replica_context().all_gather(ranges[None], axis=0)
    return tf.stack([tf.reduce_min(every[:, 0], 0), tf.reduce_max(every[:, 1], 0)])
