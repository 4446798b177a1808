"""Fits qparams to runtimes that take one scale and one zero point for a tensor.

ONNX and LiteRT files declare one pair for each tensor, while its true qparams may differ by
channel. Weights and biases make up the difference. Ops without either, such as an add or a
product, need true qparams of a certain form, which the functions here find for a given range.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from kquant.core import QMAX, QParams, Range

_FINEST = 1e-12


class DeclaredQParams(NamedTuple):
    """The scale and zero point that a file states for a tensor, in terms of uint8."""

    scale: float
    zero_point: int

    @staticmethod
    def of(qparams: QParams) -> "DeclaredQParams":
        """The widest channel's scale and the mean zero point: exact if the channels agree."""
        zero_point = np.clip(np.rint(qparams.zero_point.mean()), 0, QMAX)
        return DeclaredQParams(float(qparams.scale.max()), int(zero_point))

    def over(self, channels: int) -> QParams:
        return QParams.of(np.full(channels, self.scale), self.zero_point)


def has_one_zero_point(qparams: QParams) -> bool:
    """Whether one whole number stands for zero in every channel."""
    return bool(np.abs(qparams.zero_point - DeclaredQParams.of(qparams).zero_point).max() < 1e-3)


def is_per_tensor(qparams: QParams) -> bool:
    return has_one_zero_point(qparams) and is_proportional(qparams.scale, 1.0)


def is_proportional(scale: np.ndarray, other: ArrayLike) -> bool:
    ratio = scale / other
    return bool(np.allclose(ratio, ratio[0], rtol=1e-5, atol=0))


def is_same(qparams: QParams, other: QParams) -> bool:
    same_zero = np.allclose(qparams.zero_point, other.zero_point, rtol=0, atol=1e-3)
    return bool(same_zero and np.allclose(qparams.scale, other.scale, rtol=1e-5, atol=0))


def coarseness(qparams: QParams, planned: QParams) -> float:
    """The ratio of the scales to the planned ones, as the root mean square over the channels."""
    return float(np.sqrt(np.mean(np.square(qparams.scale / planned.scale))))


def per_channel(span: Range) -> QParams:
    """The finest qparams for `span` and zero, with a scale and a zero point for each channel."""
    low, high = np.minimum(span[0], 0), np.maximum(span[1], 0)
    scale = np.maximum((high - low) / QMAX, _FINEST)
    return QParams.of(scale, np.rint(-low / scale))


def covering(span: Range, equalization: ArrayLike = 1.0) -> QParams:
    """The finest qparams for `span` with one zero point, and scales in given proportions."""
    factors = np.broadcast_to(equalization, span[0].shape)
    below, above = max(-(span[0] / factors).min(), 0), max((span[1] / factors).max(), 0)
    scales = _scales(np.array([below]), np.array([above]))[:, 0]
    zero_point = int(scales.argmin())
    return QParams.of(factors * scales[zero_point], zero_point)


def with_one_zero_point(span: Range) -> QParams:
    """The finest qparams for `span` with one zero point, and a scale for each channel."""
    scales = _scales(np.maximum(-span[0], 0), np.maximum(span[1], 0))
    zero_point = int(np.square(scales / scales.min(0)).sum(1).argmin())
    return QParams.of(scales[zero_point], zero_point)


def _scales(below: np.ndarray, above: np.ndarray) -> np.ndarray:
    """For each zero point and each channel, the scale that reaches both ends."""
    zero_points = np.arange(QMAX + 1.0)[:, None]
    # An end with no levels may still lie a fraction of a step from zero.
    down, up = np.maximum(zero_points, 0.25), np.maximum(QMAX - zero_points, 0.25)
    return np.maximum(np.maximum(below / down, above / up), _FINEST)


def widened(qparams: QParams, factor: float) -> QParams:
    """`qparams` reaching `factor` times as far from zero."""
    return QParams.of(qparams.scale * factor, qparams.zero_point)


def clipping(qparams: QParams, ceiling: float = np.inf) -> QParams:
    """The part of the range from zero to `ceiling`, so that saturation computes a relu."""
    _, high = qparams.limits(high=ceiling)
    return QParams.of(np.maximum(high, np.minimum(qparams.scale, ceiling)) / QMAX, 0)


ADD_RATIOS = (2.0**-9, 2.0**7)
"""Limits on an add's input scales over its output scale. XNNPACK's are a factor of two wider."""


def addend(
    x: QParams, x_declared: DeclaredQParams, span: Range, total: QParams
) -> tuple[QParams, DeclaredQParams, DeclaredQParams]:
    """Solve `x + addend = total` for an integer add, which knows nothing of channels.

    The scales of `x` must be proportional to those of `total`. The addend lies within `span`, and
    its zero points take up what those of `x` and `total` differ by from their declared ones.

    Returns:
        The addend's true and declared qparams, and the declared qparams of the total.
    """
    ratio = float(x.scale[0] / total.scale[0])
    declared = DeclaredQParams(x_declared.scale / ratio, DeclaredQParams.of(total).zero_point)
    shift = total.zero_point - declared.zero_point - ratio * (x.zero_point - x_declared.zero_point)
    # Beyond these ends the total saturates, whatever `x` is.
    (x_low, x_high), (y_low, y_high) = x.limits(), total.limits()
    low, high = (np.clip(end, y_low - x_high, y_high - x_low) / total.scale + shift for end in span)
    scale, zero_point = DeclaredQParams.of(covering((low, high)))
    scale = float(np.clip(scale, *ADD_RATIOS))
    true = QParams.of(total.scale * scale, zero_point + shift / scale)
    return true, DeclaredQParams(declared.scale * scale, zero_point), declared
