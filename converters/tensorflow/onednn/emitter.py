"""Int8 layers and pools on oneDNN's kernels."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf

from kquant.backend import float_ops
from kquant.converters.ir import IntLinear, Quantize
from kquant.converters.tensorflow import portable
from kquant.converters.tensorflow.clusters import Cluster
from kquant.converters.tensorflow.onednn import kernels
from kquant.converters.tensorflow.onednn.ownership import owners
from kquant.core import Graph, Node, ops
from kquant.core.cost import elements

_QUANTIZED = {"uint8": tf.quint8, "int8": tf.qint8, "int32": tf.qint32}
_PLAIN = {tf.quint8: tf.uint8, tf.qint32: tf.int32}


class OneDnn:
    """Emits nodes. Tensors stay in the kernels' own dtypes until an ordinary op reads them."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.owners, self.batch_of = graph, owners(graph), _batch_sources(graph)

    def is_supported(self, node: Node) -> bool:
        op, output = node.op, self.graph.tensors[node.output]
        if isinstance(op, Quantize) and output.qparams:
            is_simple = output.qparams.has_one_scale and output.qparams.has_zero_point(0)
            return is_simple and output.dtype == "uint8" and 1 <= len(output.shape) <= 5
        is_kernel = isinstance(op, IntLinear) or (
            isinstance(op, ops.Pool) and not op.window.pads_explicitly
        )
        return is_kernel and self.graph.tensors[node.input].qparams is not None

    def emit(self, node: Node, inputs: Sequence[tf.Tensor], weights: tf.Tensor | None) -> tf.Tensor:
        x, op = inputs[0], node.op
        if isinstance(op, Quantize):
            return kernels.quantize(x, float(self.graph.qparams(node.output).scale[0]))
        if isinstance(op, ops.Pool):
            return kernels.pool(_quantized(x), op)
        if op.linear.window:
            with tf.control_dependencies(self._shape_checks(node, op.window, x, inputs[1:])):
                return self._conv(node, op.linear, weights, *inputs)
        # One row of pixels is several times faster than a batch of single ones.
        pixels = tf.reshape(x, (1, 1, -1, op.weights.shape[0]))
        y = self._conv(node, replace(op.linear, window=ops.Window.pointwise(2)), weights, pixels)
        return portable.unflattened(y, x)

    def _conv(
        self, node: Node, linear: ops.Linear, weights: tf.Tensor, x: tf.Tensor, *added: tf.Tensor
    ) -> tf.Tensor:
        graph, op, output = self.graph, node.op, self.graph.tensors[node.output]
        residual = None
        if added:
            qparams = graph.qparams(node.inputs[1])
            op = replace(op, bias=op.bias - qparams.zero_point * qparams.scale.astype(np.float64))
            own = added[0] if node in self.owners else tf.raw_ops.DeepCopy(x=plain(added[0]))
            ratio = qparams.scale / graph.qparams(node.output).scale
            residual = (_quantized(own), float(np.median(ratio)))
        multiplier, bias = op.requantization(graph.qparams(node.input), 0, output.qparams, 0)
        return kernels.conv(
            _quantized(x),
            _quantized(weights),
            linear,
            multiplier if output.qparams else np.ones(()),
            bias,
            _QUANTIZED[output.dtype],
            op.relu,
            residual,
        )

    def _shape_checks(
        self, node: Node, window: ops.Window, x: tf.Tensor, residual: Sequence[tf.Tensor]
    ) -> list[tf.Operation]:
        """The kernel checks no shapes: it would overrun a short residual."""
        sources = {self.batch_of[tensor] for tensor in node.inputs}
        if self.graph.tensors[node.input].is_static and len(sources) == 1:
            return []
        shape = [length or tf.shape(x)[axis] for axis, length in enumerate(x.shape)]
        amounts = float_ops.padding(window, x)
        geometry = zip(amounts, window.spans, window.strides, strict=True)
        lengths = [
            (shape[axis] + before + after - span) // stride + 1
            for axis, ((before, after), span, stride) in enumerate(geometry, 1)
        ]
        expected = tf.stack([shape[0], *lengths, node.op.weights.shape[-1]])
        fits = expected > 0
        for value in residual:
            fits &= tf.equal(expected, tf.shape(value))
        message = f"The input's size does not suit layer {node.name!r}, whose output would be"
        return [
            tf.raw_ops.Assert(condition=tf.reduce_all(fits), data=[message, expected], summarize=4)
        ]


def _batch_sources(graph: Graph) -> dict[str, str]:
    """For each tensor, the earliest one that is sure to have the same batch size."""
    sources = {tensor: tensor for tensor in graph.inputs}
    for outer in graph.nodes:
        for node in outer.op.nodes if isinstance(outer.op, Cluster) else [outer]:
            inherited = {sources[tensor] for tensor in node.inputs}
            keeps = len(inherited) == 1 and not _may_change_batch(graph, node)
            sources.update({y: sources[node.input] if keeps else y for y in node.outputs})
    return sources


def _may_change_batch(graph: Graph, node: Node) -> bool:
    if isinstance(node.op, ops.Reshape):
        x, y = graph.tensors[node.input], graph.tensors[node.output]
        return not (x.is_static and y.is_static and elements(x.shape) == elements(y.shape))
    if isinstance(node.op, ops.Slice):
        return node.op.key[0] != slice(None)
    return isinstance(node.op, ops.FloatFallback | ops.Transpose | ops.Rearrange)


def plain(x: tf.Tensor) -> tf.Tensor:
    return tf.bitcast(x, _PLAIN[x.dtype]) if x.dtype in _PLAIN else x


def _quantized(x: tf.Tensor) -> tf.Tensor:
    return x if x.dtype in _PLAIN else tf.bitcast(x, _QUANTIZED[x.dtype.name])
