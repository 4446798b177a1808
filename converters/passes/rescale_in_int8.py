"""Dequantize, affine layers, relu, Quantize becomes one 1x1 depthwise conv.

That covers a batch norm in front of a conv, a relu by itself, and a plain change of qparams.
"""

import numpy as np

from kquant.converters.ir import Dequantize, IntLinear, Quantize
from kquant.core import QMAX, Graph, Node, QParams, ops

_WEIGHT = 64
"""Large, so that it survives a coarser scale; and exact on CPUs without VNNI."""


def rescale_in_int8(graph: Graph) -> Graph:
    fused = {node: _fused(graph, node) for node in graph.nodes if isinstance(node.op, Quantize)}
    return graph.rewritten({old: [new] for old, new in fused.items() if new})


def _fused(graph: Graph, quantize: Node) -> Node | None:
    tensor, output = quantize.input, graph.tensors[quantize.output]
    if len(output.shape) not in (3, 4) or output.shape[-1] is None:
        return None
    name, relu = quantize.name, False
    if activation := graph.producer(tensor, ops.Activation):
        if not _saturation_computes(activation.op, graph.qparams(quantize.output)):
            return None
        name, relu, tensor = activation.name, True, activation.input
    tensor, scale, bias = ops.affine_before(graph, tensor)
    dequantize = graph.producer(tensor, Dequantize)
    if dequantize is None:
        return None
    scale *= graph.qparams(dequantize.input).scale / _WEIGHT
    rank = len(output.shape) - 2
    weights = np.full((*(1,) * (rank + 1), output.channels), _WEIGHT)
    kind: ops.LinearKind = "depthwise" if output.channels > 1 else "conv"
    linear = ops.Linear(kind, weights.shape, ops.Window.pointwise(rank), output.channels)
    op = IntLinear.of(linear, weights, scale, bias, relu)
    return Node(name, op, dequantize.inputs, quantize.outputs)


def _saturation_computes(activation: ops.Activation, qparams: QParams) -> bool:
    reach = float(qparams.scale.max()) * QMAX
    within = reach <= activation.live_range[1] * (1 + 1e-6)
    return activation.is_clip and qparams.has_zero_point(0) and within
