"""The mean over the spatial axes, in int8, on a tensor whose qparams differ by channel.

MEAN cannot rescale by channel. A depthwise conv can, but is fast only up to 25 taps. So large
means are taken in stages, each with qparams that keep its rounding small beside the last one's.
"""

import math
from dataclasses import replace

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from kquant.converters import fitting
from kquant.converters.fitting import DeclaredQParams
from kquant.converters.litert import kernels
from kquant.converters.litert.flatbuffer import File, Value, constant
from kquant.converters.litert.kernels import QTensor
from kquant.core import QParams, Range, Shape, ops

_SIDE = 5
_MOST_TAPS = _SIDE**2
"""XNNPACK's fast depthwise kernels stop here."""

_RATIOS = (2.0**-7, 2.0**7)
"""Limits on MEAN's output scale over its input scale, within those of XNNPACK."""


def mean(file: File, x: QTensor, shape: Shape, qparams: QParams) -> QTensor | None:
    """With `qparams`, if the lengths are known. None if int8 would lose too much."""
    declared, direct = _direct_qparams(x, qparams)
    if None not in x.shape[1:] and not fitting.is_same(direct, qparams):
        y = _in_stages(file, x, qparams)
    elif np.median(direct.scale / qparams.scale) <= kernels.COARSEST:
        axes = constant("axes", range(1, len(x.shape) - 1), "int32")
        result = Value(x.value.name, shape, "int8", declared)
        options = schema.ReducerOptionsT(keepDims=len(shape) == len(x.shape))
        return QTensor(file.add("MEAN", [x.value, axes], result, options), direct)
    else:
        return None
    return _shaped(file, y, shape)


def _direct_qparams(x: QTensor, qparams: QParams) -> tuple[DeclaredQParams, QParams]:
    """The finest qparams that one MEAN can write and that cover all of `qparams`."""
    shift = x.qparams.zero_point - x.declared.zero_point
    low, high = (end / x.qparams.scale + shift for end in qparams.limits())
    ratio, zero_point = DeclaredQParams.of(fitting.covering((low, high)))
    ratio = float(np.clip(ratio, *_RATIOS))
    declared = DeclaredQParams(x.declared.scale * ratio, zero_point)
    return declared, QParams.of(x.qparams.scale * ratio, zero_point + shift / ratio)


def _in_stages(file: File, x: QTensor, qparams: QParams) -> QTensor:
    batch, *lengths, channels = x.shape
    count = math.prod(length or 1 for length in lengths)
    if len(lengths) != 2:
        x = _shaped(file, x, (batch, 1, count, channels))
    # Values count from the declared zero point, so padding adds nothing. The last stage undoes it.
    origin = (x.declared.zero_point - x.qparams.zero_point) * x.qparams.scale
    x = QTensor(x.value, QParams.of(x.qparams.scale, x.declared.zero_point))
    padded = 1
    while _area(x) > _MOST_TAPS**2:
        x, block = _blocks(file, x)
        padded *= block
    area = _area(x)
    if area > _MOST_TAPS:
        low, high = (end - origin for end in qparams.limits())
        x, area = _interleaved(file, x, (low, high))
    gain = np.array([padded * area / count])
    window = replace(ops.Window.pointwise(2), size=(x.shape[1] or 1, x.shape[2] or 1))
    affine = ops.Affine(gain, origin)
    return kernels.window_mean(file, x, window, (batch, 1, 1, channels), qparams, affine=affine)


def _blocks(file: File, x: QTensor) -> tuple[QTensor, int]:
    """The mean of each block of neighbours, and a block's size. So many roundings average out."""
    batch, height, width, channels = x.shape
    assert height and width
    rows = min(height, max(_SIDE, _MOST_TAPS // width))
    size = (rows, _MOST_TAPS // rows)
    shape = (batch, -(-height // size[0]), -(-width // size[1]), channels)
    window = ops.Window(size, size, (1, 1), "same")
    return kernels.window_mean(file, x, window, shape, x.qparams, x.declared), math.prod(size)


def _interleaved(file: File, x: QTensor, span: Range) -> tuple[QTensor, int]:
    """The means of a few parts, and the area with padding.

    Each part samples the whole image, so it needs little more than `span`, the range of the mean.
    """
    batch, area, channels = x.shape[0], _area(x), x.shape[-1]
    parts = -(-area // _MOST_TAPS)
    taps = -(-area // parts)
    x = _shaped(file, x, (batch, 1, area, channels))
    if spare := parts * taps - area:
        x = QTensor(kernels.pad(file, x.value, ((0, 0), (0, spare))), x.qparams)
    # The errors of the parts average out by as much as their range is widened.
    middle, half = (span[0] + span[1]) / 2, (span[1] - span[0]) / 2 * math.sqrt(parts)
    low, high = np.clip([middle - half, middle + half], *x.qparams.limits())
    window = ops.Window((1, taps), (1, 1), (1, parts), ((0, 0), (0, 0)))
    qparams, shape = fitting.per_channel((low, high)), (batch, 1, parts, channels)
    if 2 * parts > _MOST_TAPS:
        return kernels.window_mean(file, x, window, shape, qparams), parts * taps
    # Two roundings half a step apart, once averaged, are twice as fine as one.
    declared = DeclaredQParams.of(qparams)
    shifted = (QParams.of(qparams.scale, qparams.zero_point + shift) for shift in (-0.25, 0.25))
    copies = [kernels.window_mean(file, x, window, shape, each, declared).value for each in shifted]
    both = Value(x.value.name, (batch, 1, 2 * parts, channels), "int8", declared)
    return QTensor(kernels.concat(file, copies, both, axis=2), qparams), parts * taps


def _area(x: QTensor) -> int:
    return (x.shape[1] or 1) * (x.shape[2] or 1)


def _shaped(file: File, x: QTensor, shape: Shape) -> QTensor:
    return x if x.shape == shape else QTensor(kernels.reshape(file, x.value, shape), x.qparams)
