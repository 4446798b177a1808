"""Rewrites that fit the integer graph to what TensorFlow's int8 kernels accept."""

from dataclasses import dataclass, replace

import numpy as np

from kquant import ops
from kquant.converters.ir import Dequantize, IntLinear, Quantize, is_int8_conv, is_int8_linear
from kquant.converters.onednn.islands import form_islands
from kquant.converters.onednn.kernels import MATMUL_ACTIVATIONS
from kquant.converters.onednn.portable import WindowPad, stored_zero_point
from kquant.graph import Graph, Node, Tensor
from kquant.numerics import MIDDLE_CODE

_FAST_GROUP = 16
"""Narrower groups fall back to oneDNN's unoptimized kernel."""


@dataclass(frozen=True, eq=False)
class ActivatedMatMul(IntLinear):
    """A matmul that applies one of `MATMUL_ACTIVATIONS` to its float result."""

    activation: str | None = None


def lower(graph: Graph, allow_signed: bool) -> Graph:
    graph = fuse_activations(rescale_sums_outside(average_codes(graph)))
    return form_islands(pad_beforehand(store_signed(graph) if allow_signed else graph))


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


def fuse_activations(graph: Graph) -> Graph:
    replacements: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        on_codes = is_int8_linear(graph, node)
        reader = graph.sole_reader(node.output, ops.Activation)
        if not (on_codes and reader and reader.op.name in MATMUL_ACTIVATIONS):
            continue
        if is_matmul(graph, node) and (not node.op.relu or reader.op.is_clip):
            fused = ActivatedMatMul(**vars(node.op), activation=reader.op.name)
            replacements |= {node: [replace(node, op=fused, outputs=reader.outputs)], reader: []}
    return graph.rewritten(replacements)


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
    unsigned.update(graph.inputs, graph.outputs)
    signed = {
        name: replace(tensor, dtype="int8")
        for name, tensor in graph.tensors.items()
        if tensor.grid and tensor.grid.has_zero_point(MIDDLE_CODE) and name not in unsigned
    }
    return graph.rewritten({}, signed)


def pad_beforehand(graph: Graph) -> Graph:
    """A conv whose real zero is not code 0 gets its padding as a node of its own."""
    replacements, tensors = {}, {}
    for node in filter(lambda node: is_int8_conv(graph, node), graph.nodes):
        x, window, name = graph.tensors[node.input], node.op.window, f"{node.output}_padded"
        if not window.pads or not stored_zero_point(graph.grid(node.input), x.dtype).any():
            continue
        amounts = window.amounts(x.shape[1:3])
        lengths = [n and amounts and n + sum(amounts[i]) for i, n in enumerate(x.shape[1:3])]
        tensors[name] = replace(x, shape=(x.shape[0], *lengths, x.shape[3]))
        conv = node.op.with_window(padding=((0, 0), (0, 0)))
        replacements[node] = [
            Node(node.name, WindowPad(window), node.inputs[:1], (name,)),
            replace(node, op=conv, inputs=(name, *node.inputs[1:])),
        ]
    return graph.rewritten(replacements, tensors)


def average_codes(graph: Graph) -> Graph:
    """A mean reads the codes themselves, and dequantizes only its small result."""
    return graph.rewritten(
        {
            node: [replace(node, inputs=dequantize.inputs)]
            for node in graph.nodes
            if isinstance(node.op, ops.GlobalMean)
            and (dequantize := graph.producer(node.input, Dequantize))
        }
    )
