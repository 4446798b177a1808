"""A conv or matmul whose float result is only quantized writes the codes itself."""

from dataclasses import replace

from kquant.converters.ir import Quantize, is_int8_linear
from kquant.graph import Graph


def fuse_requantize(graph: Graph) -> Graph:
    replacements = {}
    for node in graph.nodes:
        if not is_int8_linear(graph, node):
            continue
        quantize = graph.sole_reader(node.output, Quantize)
        if quantize and (not node.op.relu or graph.grid(quantize.output).has_zero_point(0)):
            replacements[node] = [replace(node, outputs=quantize.outputs)]
            replacements[quantize] = []
    return graph.rewritten(replacements)
