"""A conv or matmul whose float result is only quantized writes the codes itself."""

from dataclasses import replace

from kquant.converters.ir import IntLinear, Quantize
from kquant.graph import Graph


def fuse_requantize(graph: Graph) -> Graph:
    replacements = {}
    for node in graph.nodes:
        if not isinstance(node.op, IntLinear) or graph.tensors[node.input].grid is None:
            continue
        quantize = graph.sole_reader(node.output, Quantize)
        if quantize and (not node.op.relu or graph.grid(quantize.output).has_zero_point(0)):
            replacements[node] = [replace(node, outputs=quantize.outputs)]
            replacements[quantize] = []
    return graph.rewritten(replacements)
