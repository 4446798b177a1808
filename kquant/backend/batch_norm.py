"""Batch norm that can freeze inside a compiled training step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from kquant.backend.calls import AffineCall


@dataclass(frozen=True, eq=False)
class BatchNormCall(AffineCall):
    """`factors` is the layer at inference.

    Attributes:
        pinned: The model always calls the layer with `training=False`.
    """

    layer: keras.layers.BatchNormalization
    pinned: bool = False

    @staticmethod
    def of(op: Any, layer: keras.layers.BatchNormalization, pinned: bool) -> "BatchNormCall":
        def factors() -> tuple[tf.Tensor, tf.Tensor]:
            gamma, beta = _gamma_and_beta(layer)
            scale = gamma * tf.math.rsqrt(layer.moving_variance + layer.epsilon)
            return scale, beta - layer.moving_mean * scale

        return BatchNormCall(op, layer, factors, pinned=pinned)

    def is_live(self, training: Any) -> bool:
        """Whether this call uses the batch's statistics, unless it has been frozen."""
        return bool(training) and self.layer.trainable and not self.pinned

    def train(
        self,
        frozen: tf.Tensor,
        x: tf.Tensor,
        frozen_output: Callable[[], tf.Tensor],
        bias: tf.Tensor | float = 0.0,
    ) -> tf.Tensor:
        """Normalize `x + bias` and update the statistics; or, if frozen, skip all that.

        The bias cancels in the result, so only the moving mean needs it.
        """
        layer = self.layer
        variables = layer.moving_mean, layer.moving_variance
        moving = [tf.convert_to_tensor(variable) for variable in variables]
        gamma, beta = _gamma_and_beta(layer)
        operands = x, gamma, beta + 0 * bias, layer.epsilon  # A zero gradient, not a missing one.
        # Replicas cannot exchange statistics inside a branch.
        synchronized = _synchronized(*operands) if layer.synchronized else None

        def live() -> Sequence[tf.Tensor]:
            y, mean, variance = synchronized or _fused(*operands)
            return y, mean + bias, variance

        y, *batch = tf.cond(frozen, lambda: (frozen_output(), *moving), live)
        for variable, old, new in zip(variables, moving, batch, strict=True):
            variable.assign(old + (1 - layer.momentum) * (tf.stop_gradient(new) - old))
        return y


def _gamma_and_beta(layer: keras.layers.BatchNormalization) -> tuple[tf.Tensor, tf.Tensor]:
    shape = layer.moving_mean.shape
    gamma = tf.convert_to_tensor(layer.gamma) if layer.scale else tf.ones(shape)
    return gamma, tf.convert_to_tensor(layer.beta) if layer.center else tf.zeros(shape)


def _fused(x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor, epsilon: float) -> Sequence[tf.Tensor]:
    """One kernel forward and one back, where Keras's own layer takes a dozen."""
    maps = x if x.shape.rank == 4 else tf.reshape(x, (-1, 1, 1, x.shape[-1]))
    y, mean, variance, *_ = tf.raw_ops.FusedBatchNormV3(
        x=maps, scale=gamma, offset=beta, mean=[], variance=[], epsilon=epsilon
    )
    count = tf.cast(tf.size(x) // x.shape[-1], tf.float32)
    # The kernel applies Bessel's correction; Keras does not.
    biased = variance * (count - 1) / count
    return y if maps is x else tf.reshape(y, tf.shape(x)), mean, biased


def _synchronized(
    x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor, epsilon: float
) -> Sequence[tf.Tensor]:
    mean, variance = keras.ops.moments(x, list(range(x.shape.rank - 1)), synchronized=True)
    return tf.nn.batch_normalization(x, mean, variance, beta, gamma, epsilon), mean, variance
