"""The integer graph in NumPy: the oracle that every runtime is held to."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import tensorflow as tf

from kquant.backend import float_ops
from kquant.converters.ir import Dequantize, IntLinear, Quantize
from kquant.core import ops
from kquant.core.graph import Graph, Node, execute


def run(graph: Graph, inputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """The value of every tensor."""
    fed = dict(zip(graph.inputs, inputs, strict=True))
    return execute(graph.nodes, fed, partial(run_node, graph), keep=graph.tensors)


def run_node(graph: Graph, node: Node, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    x, op = inputs[0], node.op
    qparams = graph.tensors[node.input].qparams
    match op:
        case Quantize():
            return [graph.qparams(node.output).quantize(x)]
        case Dequantize() if qparams:
            return [qparams.dequantize(x)]
        case IntLinear():
            return [_int_linear(graph, node, inputs)]
        case ops.Pad(amounts=tuple() as amounts) if qparams:
            return [
                (_pad(x - qparams.zero_point, amounts, 0) + qparams.zero_point).astype(np.uint8)
            ]
        case ops.Pool(kind="max") if qparams:
            return [np.max(list(_taps(x, op.window, 0)), axis=0)]
        case ops.Pool() if qparams:
            mean = np.nanmean(list(_taps(x.astype(np.float64), op.window, np.nan)), axis=0)
            return [np.rint(mean).astype(np.uint8)]
    return [y.numpy() for y in float_ops.evaluate(op, [tf.constant(value) for value in inputs])]


def _int_linear(graph: Graph, node: Node, inputs: Sequence[np.ndarray]) -> np.ndarray:
    op, qparams, output = (
        node.op,
        graph.tensors[node.input].qparams,
        graph.tensors[node.output].qparams,
    )
    weights = op.weights.astype(np.float64)  # Holds these integer sums exactly.
    if op.linear.kind == "embedding":
        return (weights * op.scale).T[inputs[0].astype(np.int64)].astype(np.float32)
    x = inputs[0].astype(np.float64) - (qparams.zero_point if qparams else 0)
    if op.input_scale is not None:
        weights /= op.input_scale
    y = _sums(op.linear, x, weights) * op.scale + op.bias
    if len(inputs) > 1:
        y += graph.qparams(node.inputs[1]).dequantize(inputs[1])
    y = np.maximum(y, 0) if op.relu else y
    return output.quantize(y) if output else y.astype(np.float32)


def _sums(linear: ops.Linear, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    if linear.window is None:
        return x @ weights
    if linear.kind == "transposed":
        return float_ops.linear(linear, tf.constant(x), tf.constant(weights)).numpy()
    *_, inputs, outputs = weights.shape
    by_group = weights.reshape(-1, inputs, linear.groups, outputs // linear.groups)
    total = np.zeros(())
    for patch, tap in zip(_taps(x, linear.window, 0), by_group, strict=True):
        grouped = patch.reshape(-1, linear.groups, inputs).transpose(1, 0, 2)
        sums = (grouped @ tap.transpose(1, 0, 2)).transpose(1, 0, 2)
        total = total + sums.reshape(*patch.shape[:-1], outputs)
    return total


def _pad(x: np.ndarray, amounts: ops.Amounts, fill: float) -> np.ndarray:
    return np.pad(x, [(0, 0), *amounts, (0, 0)], constant_values=fill)


def _taps(x: np.ndarray, window: ops.Window, fill: float) -> Iterator[np.ndarray]:
    """For each place in the window, the input element that it covers at every output."""
    amounts = window.amounts(x.shape[1:-1])
    assert amounts is not None
    x = _pad(x, amounts, fill)
    geometry = list(zip(x.shape[1:-1], window.spans, window.strides, window.dilations, strict=True))
    for place in np.ndindex(window.size):
        slices = [
            slice(at * dilation, at * dilation + length - span + 1, stride)
            for at, (length, span, stride, dilation) in zip(place, geometry, strict=True)
        ]
        yield x[:, *slices]
