"""Makes a conv on a few channels cheaper, by reading neighbouring pixels as one.

XNNPACK takes the channels of each tap in runs of up to eight, so an image's three waste most
of a run. Pixels that lie side by side in memory can be one wider pixel, with fewer taps.
"""

import numpy as np

from kquant.converters.ir import IntLinear
from kquant.converters.litert import kernels
from kquant.converters.litert.flatbuffer import File
from kquant.converters.litert.kernels import Codes

_RUN = 8


def merge_pixels(file: File, op: IntLinear, x: Codes) -> tuple[IntLinear, Codes]:
    """The same sums, with each stride of the width as one pixel, where that saves taps."""
    if op.linear.kind != "conv" or op.linear.groups > 1 or op.window.dilations[1] > 1:
        return op, x
    (batch, height, width, _), (rows, columns, channels, filters) = x.shape, op.weights.shape
    stride, amounts = op.window.strides[1], op.window.amounts((height, width))
    if width is None or amounts is None or width % stride or stride * channels > _RUN:
        return op, x
    before, after = amounts[1]
    lead = -before % stride
    taps, outputs = -(-(lead + columns) // stride), (width + before + after - columns) // stride + 1
    left = (before + lead) // stride
    right = outputs + taps - 1 - left - width // stride
    if taps >= columns or right < 0 or (batch, height) == (None, None):
        return op, x
    spare = (lead, taps * stride - lead - columns)
    weights = np.pad(op.weights, [(0, 0), spare, (0, 0), (0, 0)])
    op = op.with_weights(weights.reshape(rows, taps, stride * channels, filters)).with_window(
        size=(rows, taps), strides=(op.window.strides[0], 1), padding=(amounts[0], (left, right))
    )
    merged = kernels.reshape(file, x.value, (batch, height, width // stride, stride * channels))
    return op, Codes(merged, x.grid.tiled(stride))
