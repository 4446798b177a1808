"""Rounding with straight-through gradients. Ties go to even, as in the int8 kernels."""

from collections.abc import Callable
from functools import cache
from typing import Any

import tensorflow as tf

from kquant.backend.compiling import traced
from kquant.layers.quantizers.ranges import Bounds, clipping_rate


def maybe_compiled(function: Callable[..., Any], compile: bool) -> Callable[..., Any]:
    """XLA makes one pass over memory of many, but takes a moment for each new shape."""
    return _compiled(function) if compile and not tf.executing_eagerly() else function


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return traced(function, jit_compile=True)


def round_through(x: tf.Tensor) -> tf.Tensor:
    return x + tf.stop_gradient(tf.math.rint(x) - x)


def fake_quantize(
    x: tf.Tensor,
    scale: tf.Tensor,
    low: tf.Tensor,
    high: tf.Tensor,
    bounds: Bounds | None = None,
    log_scale: tf.Tensor | None = None,
    compile: bool = False,
) -> list[tf.Tensor]:
    """Clip `x` to [low, high] and round it to a multiple of `scale`.

    If `bounds` are given, the first sample's clipping rate follows in the result.

    Gradients reach `x` wherever it was not clipped. If `log_scale` is given, it gets the
    gradient of the logarithm of `scale`, as in learned step size quantization (LSQ).
    """

    @tf.custom_gradient
    def forward(x: tf.Tensor, *gain: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., Any]]:
        y, *rate = maybe_compiled(_fake_quantize, compile)(x, scale, low, high, bounds)

        def backward(dy: tf.Tensor, *_: tf.Tensor) -> Any:
            dy = tf.convert_to_tensor(dy)
            if gain:
                return maybe_compiled(_both_gradients, compile)(dy, x, y, low, high)
            return maybe_compiled(_input_gradient, compile)(dy, x, low, high)

        return [y, *rate], backward

    return forward(x) if log_scale is None else forward(x, log_scale)


def _fake_quantize(
    x: tf.Tensor, scale: tf.Tensor, low: tf.Tensor, high: tf.Tensor, bounds: Bounds | None
) -> list[tf.Tensor]:
    y = tf.math.rint(tf.minimum(tf.maximum(x, low), high) * (1 / scale)) * scale
    return [y] if bounds is None else [y, clipping_rate(bounds, x[:1], scale, low, high)]


def _input_gradient(dy: tf.Tensor, x: tf.Tensor, low: tf.Tensor, high: tf.Tensor) -> tf.Tensor:
    return tf.where((x > low) & (x <= high), dy, 0.0)


def _both_gradients(
    dy: tf.Tensor, x: tf.Tensor, y: tf.Tensor, low: tf.Tensor, high: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    dx = _input_gradient(dy, x, low, high)
    return dx, tf.reduce_sum(dy * y - dx * x)
