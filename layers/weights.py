"""The weight quantizer: symmetric, by output channel, ties to even."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from kquant.layers.rounding import maybe_compiled
from kquant.layers.state import StatefulLayer
from kquant.numerics import largest_weight


class WeightQuantizer(StatefulLayer):
    """Quantizes `kernel * fold`, where `fold` carries the scales of the kernel's inputs.

    The step follows the largest weight of each channel as training moves it.

    Attributes:
        log_gain: Below 8 bits, a finer step that clips the largest weights pays. Learned.
        nudges: Whole steps that calibration adds to the rounded weights so that their errors
            cancel. They leave the float weights as they were.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        bits: int,
        per_channel: bool,
        has_nudges: bool,
        learn_step: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.limit = float(largest_weight(bits))
        self.per_channel = per_channel
        self.learn_step = learn_step and bits < 8
        self.nudges = self.add_state("nudges", shape, dtype="int8") if has_nudges else None
        self.log_gain = self.add_weight(
            (shape[-1] if per_channel else 1,), "zeros", trainable=self.learn_step, name="log_gain"
        )
        self.built = True

    def reset(self) -> None:
        """Back to round-to-nearest, with a step that clips nothing."""
        for variable in self.weights:
            variable.assign(tf.zeros(variable.shape, variable.dtype))

    def _state(self) -> tuple[tf.Tensor, tf.Tensor, float, bool]:
        nudges = tf.convert_to_tensor(0 if self.nudges is None else self.nudges)
        return nudges, tf.convert_to_tensor(self.log_gain), self.limit, self.per_channel

    def codes(self, kernel: tf.Tensor, fold: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The integer weights, as floats, and the step of each output channel."""
        return _codes(kernel * fold, *self._state())

    def set_codes(self, codes: np.ndarray, kernel: tf.Tensor, fold: tf.Tensor) -> None:
        """Choose the nudges that make these the integer weights."""
        assert self.nudges is not None
        nearest = tf.math.rint(kernel * fold * (1 / self.codes(kernel, fold)[1]))
        is_nearest = tf.equal(codes, tf.clip_by_value(nearest, -self.limit, self.limit))
        self.nudges.assign(tf.saturate_cast(tf.where(is_nearest, 0.0, codes - nearest), tf.int8))

    def simulate(self, kernel: tf.Tensor, fold: tf.Tensor, training: Any, learns: Any) -> tf.Tensor:
        """The kernel that the integer weights stand for. `learns` is 0 to hold the step still."""
        nudges, log_gain, *settings = self._state()
        fold = tf.stop_gradient(fold)
        quantize = maybe_compiled(_simulated, bool(training))

        @tf.custom_gradient
        def forward(kernel: tf.Tensor, *gain: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
            simulated, step = quantize(kernel, fold, nudges, log_gain, *settings)

            def backward(dy: tf.Tensor) -> Any:
                if not gain:
                    return dy
                gradients = maybe_compiled(_learned_step_gradients, bool(training))
                reach = step * (self.limit + 0.5)
                return gradients(tf.convert_to_tensor(dy), kernel, fold, simulated, reach)

            return simulated, backward

        return forward(kernel, log_gain * learns) if self.learn_step else forward(kernel)


def _codes(
    folded: tf.Tensor, nudges: tf.Tensor, log_gain: tf.Tensor, limit: float, per_channel: bool
) -> tuple[tf.Tensor, tf.Tensor]:
    largest = tf.reduce_max(tf.reshape(tf.abs(folded), (-1, folded.shape[-1])), 0)
    if not per_channel:
        largest = tf.reduce_max(largest, keepdims=True)
    step = tf.maximum(largest, 1e-30) * (1 / limit) * tf.exp(log_gain)
    rounded = tf.math.rint(folded * (1 / step)) + tf.cast(nudges, tf.float32)
    return tf.clip_by_value(rounded, -limit, limit), step


def _simulated(kernel: tf.Tensor, fold: tf.Tensor, *state: Any) -> tuple[tf.Tensor, tf.Tensor]:
    codes, step = _codes(kernel * fold, *state)
    return codes * step * tf.math.reciprocal_no_nan(fold), step


def _learned_step_gradients(
    dy: tf.Tensor, kernel: tf.Tensor, fold: tf.Tensor, simulated: tf.Tensor, reach: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    inside = tf.where(tf.abs(kernel * fold) <= reach, dy, 0.0)
    by_step = tf.reshape(dy * simulated - inside * kernel, (-1, reach.shape[0]))
    return inside, tf.reduce_sum(by_step, 0)
