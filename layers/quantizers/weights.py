"""The weight quantizer: symmetric, by output channel, ties to even."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from kquant.core.qparams import PAIR_LIMIT, Pairing, largest_weight
from kquant.layers.quantizers.rounding import maybe_compiled
from kquant.layers.state import StatefulLayer


class WeightQuantizer(StatefulLayer):
    """Quantizes `kernel * fold`, where `fold` carries the scales of the kernel's inputs.

    The scale follows each channel's largest weight, or largest pair, as training moves it.

    Attributes:
        limit: The largest integer weight.
        is_paired: Neighbouring weights must also obey `PAIR_LIMIT`.
        log_scale: A finer scale, which clips the largest weights. Learned (LSQ) below 8 bits.
        gptq_offsets: Whole steps that calibration adds to the rounded weights so that their errors
            cancel. They leave the float weights as they were.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        bits: int,
        per_channel: bool,
        pairing: Pairing,
        uses_gptq: bool,
        learn_step: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.limit = float(min(largest_weight(bits), PAIR_LIMIT // (2 if pairing == "any" else 1)))
        self.is_paired = pairing == "neighbours" and bits == 8 and shape[-2] > 1
        self.per_channel = per_channel
        self.learn_step = learn_step and bits < 8
        dtype = "int32" if tf.distribute.has_strategy() else "int8"  # Workers cannot share int8.
        self.gptq_offsets = (
            self.add_state("gptq_offsets", shape, dtype=dtype) if uses_gptq else None
        )
        channels = shape[-1] if per_channel else 1
        self.log_scale = self.add_state("log_scale", (channels,), trainable=self.learn_step)
        self.built = True

    def reset(self) -> None:
        """Back to round-to-nearest, with a scale that clips nothing."""
        for variable in self.weights:
            variable.assign(tf.zeros(variable.shape, variable.dtype))

    def _state(self) -> tuple[tf.Tensor, tf.Tensor, float, bool, bool]:
        gptq_offsets = tf.convert_to_tensor(0 if self.gptq_offsets is None else self.gptq_offsets)
        settings = self.limit, self.per_channel, self.is_paired
        return gptq_offsets, tf.convert_to_tensor(self.log_scale), *settings

    def qvalues(self, kernel: tf.Tensor, fold: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The integer weights, as floats, and the scale of each output channel."""
        return _qvalues(kernel * fold, *self._state())

    def set_qvalues(self, qvalues: np.ndarray, kernel: tf.Tensor, fold: tf.Tensor) -> None:
        """Choose the GPTQ offsets that make these the integer weights."""
        assert self.gptq_offsets is not None
        nearest = tf.math.rint(kernel * fold * (1 / self.qvalues(kernel, fold)[1]))
        is_nearest = tf.equal(qvalues, tf.clip_by_value(nearest, -self.limit, self.limit))
        offsets = tf.where(is_nearest, 0.0, qvalues - nearest)
        self.gptq_offsets.assign(tf.saturate_cast(offsets, self.gptq_offsets.dtype))

    def simulate(
        self, kernel: tf.Tensor, fold: tf.Tensor, training: Any, learns: Any, bypassed: tf.Tensor
    ) -> tf.Tensor:
        """The kernel that the integer weights stand for, or else `kernel` itself if `bypassed`.

        `learns` is 0 to hold the scale still.
        """
        gptq_offsets, log_scale, *settings = self._state()
        fold = tf.stop_gradient(fold)
        quantize = maybe_compiled(_simulated, bool(training))

        @tf.custom_gradient
        def forward(kernel: tf.Tensor, *gain: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
            simulated, scale = quantize(kernel, fold, bypassed, gptq_offsets, log_scale, *settings)

            def backward(dy: tf.Tensor) -> Any:
                if not gain:
                    return dy
                gradients = maybe_compiled(_lsq_gradients, bool(training))
                reach = scale * (self.limit + 0.5)
                return gradients(tf.convert_to_tensor(dy), kernel, fold, simulated, reach)

            return simulated, backward

        return forward(kernel, log_scale * learns) if self.learn_step else forward(kernel)


def _qvalues(
    folded: tf.Tensor,
    gptq_offsets: tf.Tensor,
    log_scale: tf.Tensor,
    limit: float,
    per_channel: bool,
    is_paired: bool,
) -> tuple[tf.Tensor, tf.Tensor]:
    largest = _largest(folded)
    if is_paired:  # Two weights that add up to 127 round to at most 128.
        largest = tf.maximum(largest, _largest(tf.reduce_sum(_in_pairs(folded), 1)))
    if not per_channel:
        largest = tf.reduce_max(largest, keepdims=True)
    scale = tf.maximum(largest, 1e-30) * (1 / limit) * tf.exp(log_scale)
    rounded = tf.math.rint(folded * (1 / scale)) + tf.cast(gptq_offsets, tf.float32)
    qvalues = _clipped(rounded, limit)
    return _within_pair_limit(qvalues) if is_paired else qvalues, scale


def _largest(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_max(tf.reshape(tf.abs(x), (-1, x.shape[-1])), 0)


def _clipped(x: tf.Tensor, limit: float) -> tf.Tensor:
    return tf.minimum(tf.maximum(x, -limit), limit)


def _in_pairs(weights: tf.Tensor) -> tf.Tensor:
    """As (pairs, 2, outputs). An odd last input channel is paired with zero."""
    if weights.shape[-2] % 2:
        weights = tf.pad(weights, [*[(0, 0)] * (weights.shape.rank - 2), (0, 1), (0, 0)])
    return tf.reshape(weights, (-1, 2, weights.shape[-1]))


def _within_pair_limit(qvalues: tf.Tensor) -> tf.Tensor:
    """The two weights of a pair each give up half of its excess, rounded down and up."""
    pairs = _in_pairs(qvalues)
    total = tf.reduce_sum(pairs, 1, keepdims=True)
    pairs -= tf.floor((total - _clipped(total, float(PAIR_LIMIT))) * 0.5 + [[0.0], [0.5]])
    *taps, _, outputs = qvalues.shape
    return tf.slice(tf.reshape(pairs, (*taps, -1, outputs)), [0] * (len(taps) + 2), qvalues.shape)


def _simulated(
    kernel: tf.Tensor, fold: tf.Tensor, bypassed: tf.Tensor, *state: Any
) -> tuple[tf.Tensor, tf.Tensor]:
    qvalues, scale = _qvalues(kernel * fold, *state)
    return tf.where(bypassed, kernel, qvalues * scale * tf.math.reciprocal_no_nan(fold)), scale


def _lsq_gradients(
    dy: tf.Tensor, kernel: tf.Tensor, fold: tf.Tensor, simulated: tf.Tensor, reach: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    inside = tf.where(tf.abs(kernel * fold) <= reach, dy, 0.0)
    by_scale = tf.reshape(dy * simulated - inside * kernel, (-1, reach.shape[0]))
    return inside, tf.reduce_sum(by_scale, 0)
