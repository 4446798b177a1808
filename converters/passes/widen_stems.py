"""Fits a strided conv on an image's three channels to kernels that take channels in fours.

oneDNN's and ONNX Runtime's do, so those two exports run this pass. Four pixels side by side are
one pixel of twelve channels in memory, and the conv computes the outputs that start in such a
pixel as channels too.
"""

from dataclasses import replace

import numpy as np
import tensorflow as tf

from kquant import ops
from kquant.converters.ir import IntLinear, is_int8_conv
from kquant.graph import Graph, Node, Tensor

_RUN = 4


def widen_stems(graph: Graph) -> Graph:
    replacements, tensors = {}, {}
    for node in filter(lambda node: _is_stem(graph, node), graph.nodes):
        x, y = graph.tensors[node.input], graph.tensors[node.output]
        op = _widened(node.op, x, y)
        if op is None:
            continue
        wide_x, wide_y = f"{node.output}_wide_input", f"{node.output}_wide"
        tensors[wide_x] = _merged(x, _RUN)
        tensors[wide_y] = _merged(y, _RUN // node.op.window.strides[1])
        replacements[node] = [
            Node(node.name, _reshape(tensors[wide_x]), node.inputs, (wide_x,)),
            Node(node.name, op, (wide_x,), (wide_y,)),
            Node(node.name, _reshape(y), (wide_y,), node.outputs),
        ]
    return graph.rewritten(replacements, tensors)


def _is_stem(graph: Graph, node: Node) -> bool:
    if not is_int8_conv(graph, node) or len(node.inputs) > 1 or node.op.linear.groups > 1:
        return False
    x, window = graph.tensors[node.input], node.op.window
    return (
        x.channels < _RUN
        and x.is_static
        and window.strides[1] in (2, 4)
        and window.dilations[1] == 1
        and graph.grid(node.input).has_one_zero_point
        and graph.tensors[node.output].grid is not None
    )


def _widened(op: IntLinear, x: Tensor, y: Tensor) -> IntLinear | None:
    """The same sums on merged pixels, if the widths divide."""
    (rows, columns, channels, _), stride = op.weights.shape, op.window.strides[1]
    amounts, phases = op.window.amounts(x.shape[1:3]), _RUN // stride
    width, outputs = x.shape[2], y.shape[2]
    assert amounts and width and outputs
    left, lead = -(-amounts[1][0] // _RUN), -amounts[1][0] % _RUN
    starts = lead + stride * np.arange(phases)
    taps = -(-(int(starts[-1]) + columns) // _RUN)
    right = outputs // phases + taps - 1 - left - width // _RUN
    if width % _RUN or outputs % phases or right < 0:
        return None
    shifted = [
        np.pad(op.weights, [(0, 0), (start, taps * _RUN - start - columns), (0, 0), (0, 0)])
        for start in map(int, starts)
    ]
    weights = np.concatenate(shifted, -1).reshape(rows, taps, _RUN * channels, -1)
    wide = op.with_weights(weights).with_window(
        size=(rows, taps), strides=(op.window.strides[0], 1), padding=(amounts[0], (left, right))
    )
    return replace(wide, scale=np.tile(op.scale, phases), bias=np.tile(op.bias, phases))


def _merged(tensor: Tensor, pixels: int) -> Tensor:
    batch, height, width, _ = tensor.shape
    assert width and tensor.grid
    shape = (batch, height, width // pixels, tensor.channels * pixels)
    return Tensor(shape, tensor.dtype, tensor.grid.tiled(pixels))


def _reshape(to: Tensor) -> ops.Move:
    shape = [length or -1 for length in to.shape]
    return ops.Move(lambda x: tf.reshape(x, shape), keeps_channels=False, is_reshape=True)
