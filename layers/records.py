"""What a stored model knows about its data, without holding any of it."""

from typing import Any

import numpy as np
import tensorflow as tf

from kquant.backend.distribute import widest_of_replicas
from kquant.layers.quantizers import ranges
from kquant.layers.state import StatefulLayer


class CalibrationRecord(StatefulLayer):
    """`sqnr` is that of the outputs against float, in dB, at the last calibration."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.sqnr = self.add_state("sqnr", value=float("nan"))
        self.built = True


class InputRange(StatefulLayer):
    """Passes an input on, and notes its range and its latest shape, for making up test inputs.

    Attributes:
        is_trained: Set if the model has trained since it was last calibrated.
    """

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        self.range = self.add_state("range", (2, 1))
        self.is_trained = self.add_state("is_trained")
        self.seen_shape = self.add_state("seen_shape", (len(input_shape),))
        self.supports_masking = True

    def note(self, x: tf.Tensor) -> None:
        if x.dtype == tf.string:
            return
        finite = tf.cast(x, tf.float32)
        finite = tf.where(tf.math.is_finite(finite), finite, 0.0)
        seen = widest_of_replicas(ranges.extremes(finite, 1))
        old = tf.where(tf.reduce_any(self.seen_shape > 0), self.range, seen)
        self.range.assign(tf.stack([tf.minimum(old[0], seen[0]), tf.maximum(old[1], seen[1])]))
        self.seen_shape.assign(tf.cast(tf.shape(x), tf.float32))

    @property
    def has_seen_data(self) -> bool:
        return bool(np.any(self.seen_shape.numpy()))

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        if training:
            self.note(inputs)
            self.is_trained.assign(1.0)
        return inputs

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape
