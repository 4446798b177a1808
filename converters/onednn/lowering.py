"""Rewrites that fit the integer graph to what TensorFlow's int8 kernels accept."""

from dataclasses import replace

import numpy as np

from kquant import ops
from kquant.converters.ir import IntLinear, Quantize, is_int8_conv
from kquant.converters.onednn.islands import form_islands
from kquant.graph import Graph, Node, Tensor
from kquant.numerics import MIDDLE_CODE

_FAST_GROUP = 16
"""Narrower groups fall back to oneDNN's unoptimized kernel."""


def lower(graph: Graph, allow_signed: bool) -> Graph:
    graph = rescale_sums_outside(graph)
    return form_islands(store_signed(graph) if allow_signed else graph)


def widen_groups(graph: Graph) -> Graph:
    """Merge neighbouring groups of a grouped conv, with zeros between them."""
    replacements = {}
    for node in filter(lambda node: _is_grouped(graph, node), graph.nodes):
        *size, inputs, outputs = node.op.weights.shape
        groups = node.op.linear.groups
        widths = np.array([inputs, outputs // groups])
        divisors = (count for count in range(1, groups) if groups % count == 0)
        merged = next((n for n in divisors if not np.any(widths * n % _FAST_GROUP)), groups)
        place = np.arange(outputs) // (outputs // groups) % merged
        mask = np.arange(merged)[:, None, None] == place
        weights = (node.op.weights[..., None, :, :] * mask).reshape(*size, -1, outputs)
        replacements[node] = [
            replace(node, op=node.op.with_weights(weights, groups=groups // merged))
        ]
    return graph.rewritten(replacements)


def _is_grouped(graph: Graph, node: Node) -> bool:
    return is_int8_conv(graph, node) and node.op.linear.kind == "conv" and node.op.linear.groups > 1


def is_matmul(graph: Graph, node: Node) -> bool:
    """Only the matmul kernel writes floats, so it also takes 1x1 convs that must."""
    linear = node.op.linear
    is_pointwise = linear.window is not None and (
        linear.window.size == linear.window.strides == (1, 1) and not linear.window.pads
    )
    writes_floats = graph.tensors[node.output].dtype == "float32"
    return linear.kind == "dense" or (is_pointwise and linear.groups == 1 and writes_floats)


def rescale_sums_outside(graph: Graph) -> Graph:
    """Convs have no float output, and grouped ones no scale by channel: they give int32 sums."""
    replacements = {}
    tensors: dict[str, Tensor] = {}
    for node in graph.nodes:
        if not is_int8_conv(graph, node) or is_matmul(graph, node):
            continue
        op, output = node.op, graph.tensors[node.output]
        if output.grid and not _is_grouped(graph, node):
            continue
        sums, real = f"{node.output}_sums", f"{node.output}_real" if output.grid else node.output
        tensors |= {sums: Tensor(output.shape, "int32"), real: Tensor(output.shape)}
        unscaled: IntLinear = replace(op, scale=np.ones_like(op.scale), bias=op.bias / op.scale)
        replacements[node] = [
            Node(node.name, unscaled, node.inputs, (sums,)),
            Node(node.name, ops.Affine(op.scale, np.zeros(1, np.float32)), (sums,), (real,)),
            *([Node(node.name, Quantize(), (real,), node.outputs)] if output.grid else []),
        ]
    return graph.rewritten(replacements, tensors)


def store_signed(graph: Graph) -> Graph:
    """Keep codes with zero point 128 as int8, so that a conv's own padding is a real zero."""
    unsigned = {
        tensor
        for node in graph.nodes
        if isinstance(node.op, IntLinear) and len(node.inputs) > 1
        for tensor in (node.inputs[1], node.output)
    }
    unsigned.update(graph.outputs)
    signed = {
        name: replace(tensor, dtype="int8")
        for name, tensor in graph.tensors.items()
        if tensor.grid and tensor.grid.has_zero_point(MIDDLE_CODE) and name not in unsigned
    }
    return graph.rewritten({}, signed)
