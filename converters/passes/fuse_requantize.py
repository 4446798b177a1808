"""A conv or matmul whose float result is only quantized quantizes it itself."""

from kquant.converters.ir import Quantize, is_int8_linear
from kquant.core import Edit, Graph


def fuse_requantize(graph: Graph) -> Graph:
    edit = Edit(graph)
    for node in filter(lambda node: is_int8_linear(graph, node), graph.nodes):
        quantize = graph.sole_reader(node.output, Quantize)
        if quantize and (not node.op.relu or graph.qparams(quantize.output).has_zero_point(0)):
            edit.merge(node, quantize, node.op)
    return edit.result()
