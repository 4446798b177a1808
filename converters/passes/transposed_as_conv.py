"""A transposed conv becomes a plain one that computes each phase of the stride as channels."""

from dataclasses import replace

import numpy as np
import tensorflow as tf

from kquant import ops
from kquant.converters.ir import IntLinear, is_int8_linear
from kquant.graph import Graph, Node


def transposed_as_conv(graph: Graph) -> Graph:
    replacements, tensors = {}, {}
    for node in graph.nodes:
        if not is_int8_linear(graph, node, "transposed"):
            continue
        conv, excess = _conv(node.op)
        strides, output = node.op.window.strides, graph.tensors[node.output]
        phases = strides[0] * strides[1]
        growth = np.sum(conv.window.padding, axis=1) - conv.window.size + 1
        sizes = graph.tensors[node.input].shape[1:3]
        lengths = (size and size + int(more) for size, more in zip(sizes, growth, strict=True))
        name = f"{node.output}_phases"
        tensors[name] = replace(
            output,
            shape=(output.shape[0], *lengths, output.channels * phases),
            grid=output.grid and output.grid.tiled(phases),
            observed=output.observed and output.observed.tiled(phases),
        )
        replacements[node] = [
            Node(node.name, conv, node.inputs, (name,)),
            Node(node.name, _interleave(strides, excess), (name,), node.outputs),
        ]
    return graph.rewritten(replacements, tensors)


def _conv(op: IntLinear) -> tuple[IntLinear, list[int]]:
    """The plain conv, and how many elements too many it makes along each axis."""
    weights, amounts, excess = op.weights, [], []
    for axis, (size, stride) in enumerate(zip(op.window.size, op.window.strides, strict=True)):
        overhang = max(size - stride, 0)
        is_same = op.window.padding == "same"
        cropped, extra = (overhang // 2, 0) if is_same else (0, overhang)
        # Output `q * stride + phase` takes input `q + offset` through this tap, if it exists.
        offsets = np.arange(-((size - 1 - cropped) // stride), (stride - 1 + cropped) // stride + 1)
        taps = np.arange(stride) + cropped - offsets[:, None] * stride
        taps = np.where((taps >= 0) & (taps < size), taps, size)
        with_zero = np.insert(weights, size, 0, axis=2 * axis)
        weights = np.take(with_zero, taps, axis=2 * axis)
        extra_steps = -(-extra // stride)
        amounts.append((int(-offsets[0]), int(offsets[-1]) + extra_steps))
        excess.append(extra_steps * stride - extra)
    rows, row_phases, columns, column_phases, inputs, _ = weights.shape
    weights = weights.transpose(0, 2, 4, 1, 3, 5).reshape(rows, columns, inputs, -1)
    window = ops.Window((rows, columns), (1, 1), (1, 1), tuple(amounts))
    phases = row_phases * column_phases
    conv = op.with_weights(weights, kind="conv", window=window)
    return replace(conv, scale=np.tile(op.scale, phases), bias=np.tile(op.bias, phases)), excess


def _interleave(strides: tuple[int, ...], excess: list[int]) -> ops.Move:
    def function(x: tf.Tensor) -> tf.Tensor:
        _, height, width, _ = (length or tf.shape(x)[axis] for axis, length in enumerate(x.shape))
        channels = x.shape[-1] // (strides[0] * strides[1])
        # A row's column phases are already in order, so only whole runs of them move.
        x = tf.reshape(x, (-1, width, strides[0], strides[1] * channels))
        x = tf.transpose(x, (0, 2, 1, 3))
        x = tf.reshape(x, (-1, height * strides[0], width * strides[1], channels))
        return x[:, : -excess[0] or None, : -excess[1] or None] if any(excess) else x

    return ops.Move(function, keeps_channels=True)
