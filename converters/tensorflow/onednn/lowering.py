"""Rewrites that fit the integer graph to what TensorFlow's int8 kernels accept."""

from dataclasses import dataclass, replace

import numpy as np

from kquant.converters.ir import Dequantize, IntLinear, Quantize, is_int8_conv, is_int8_linear
from kquant.converters.passes.split_padding import split_padding
from kquant.converters.tensorflow.clusters import form_clusters
from kquant.converters.tensorflow.onednn.kernels import MATMUL_ACTIVATIONS
from kquant.converters.tensorflow.portable import stored_zero_point
from kquant.core import QMID, Edit, Graph, Node, Tensor, ops

_FAST_GROUP = 16
"""Narrower groups fall back to oneDNN's unoptimized kernel."""


@dataclass(frozen=True, eq=False)
class ActivatedMatMul(IntLinear):
    """A matmul that applies one of `MATMUL_ACTIVATIONS` to its float result."""

    activation: str | None = None


def lower(graph: Graph, allow_signed: bool) -> Graph:
    graph = fuse_activations(rescale_sums_outside(average_qvalues(graph)))
    return form_clusters(split_padding(store_signed(graph) if allow_signed else graph, _cannot_pad))


def widen_groups(graph: Graph) -> Graph:
    """Merge neighbouring groups of a grouped conv, with zeros between them."""
    edit = Edit(graph)
    for node in filter(lambda node: _is_grouped(graph, node), graph.nodes):
        *size, inputs, outputs = node.op.weights.shape
        groups = node.op.linear.groups
        widths = np.array([inputs, outputs // groups])
        divisors = (count for count in range(1, groups) if groups % count == 0)
        merged = next((n for n in divisors if not np.any(widths * n % _FAST_GROUP)), groups)
        place = np.arange(outputs) // (outputs // groups) % merged
        mask = np.arange(merged)[:, None, None] == place
        weights = (node.op.weights[..., None, :, :] * mask).reshape(*size, -1, outputs)
        edit.add(node, node.op.with_weights(weights, groups=groups // merged), node.inputs)
    return edit.result()


def _is_grouped(graph: Graph, node: Node) -> bool:
    return is_int8_conv(graph, node) and node.op.linear.kind == "conv" and node.op.linear.groups > 1


def is_matmul(graph: Graph, node: Node) -> bool:
    """Only the matmul kernel writes floats, so it also takes 1x1 convs that must."""
    writes_floats = graph.tensors[node.output].dtype == "float32"
    return node.op.linear.kind == "dense" or (node.op.linear.is_pointwise and writes_floats)


def fuse_activations(graph: Graph) -> Graph:
    edit = Edit(graph)
    for node in filter(lambda node: is_int8_linear(graph, node), graph.nodes):
        reader = graph.sole_reader(node.output, ops.Activation)
        is_fusable = reader and reader.op.name in MATMUL_ACTIVATIONS and is_matmul(graph, node)
        if reader and is_fusable and (not node.op.relu or reader.op.is_clip):
            edit.merge(node, reader, ActivatedMatMul(**vars(node.op), activation=reader.op.name))
    return edit.result()


def rescale_sums_outside(graph: Graph) -> Graph:
    """Convs have no float output, and grouped ones no scale by channel: they give int32 sums."""
    edit = Edit(graph)
    for node in filter(lambda node: is_int8_conv(graph, node), graph.nodes):
        op, y = node.op, graph.tensors[node.output]
        if is_matmul(graph, node) or (y.qparams and not _is_grouped(graph, node)):
            continue
        unscaled = replace(op, scale=np.ones_like(op.scale), bias=op.bias / op.scale)
        sums = edit.add(node, unscaled, node.inputs, Tensor(y.shape, "int32"))
        rescale = ops.Affine(op.scale, np.zeros(1, np.float32))
        real = edit.add(node, rescale, [sums], Tensor(y.shape) if y.qparams else None)
        if y.qparams:
            edit.add(node, Quantize(), [real])
    return edit.result()


def store_signed(graph: Graph) -> Graph:
    """Store tensors with zero point 128 as int8, so that a conv's own padding is a real zero."""
    unsigned = {
        tensor
        for node in graph.nodes
        if isinstance(node.op, IntLinear) and len(node.inputs) > 1
        for tensor in (node.inputs[1], node.output)
    }
    unsigned.update(graph.inputs, graph.outputs)
    signed = {
        name: replace(tensor, dtype="int8")
        for name, tensor in graph.tensors.items()
        if tensor.qparams and tensor.qparams.has_zero_point(QMID) and name not in unsigned
    }
    return graph.rewritten({}, signed)


def _cannot_pad(x: Tensor, window: ops.Window) -> bool:
    """The kernels pad with 0, which must then be the zero point."""
    return x.qparams is not None and bool(stored_zero_point(x.qparams, x.dtype).any())


def average_qvalues(graph: Graph) -> Graph:
    """A mean reads the quantized tensor itself, and dequantizes only its small result."""
    edit = Edit(graph)
    for node in filter(lambda node: isinstance(node.op, ops.GlobalMean), graph.nodes):
        if dequantize := graph.producer(node.input, Dequantize):
            edit.add(node, node.op, dequantize.inputs)
    return edit.result()
