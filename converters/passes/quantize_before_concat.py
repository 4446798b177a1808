"""Quantize(Concat(a, b)) becomes Concat(Quantize(a), Quantize(b)), which moves bytes."""

from kquant.converters.ir import Quantize
from kquant.core import Edit, Graph, Tensor, ops


def quantize_before_concat(graph: Graph) -> Graph:
    edit = Edit(graph)
    for concat in graph.nodes:
        quantize = graph.sole_reader(concat.output, Quantize)
        if not (isinstance(concat.op, ops.Concat) and quantize):
            continue
        qparams, start, parts = graph.qparams(quantize.output), 0, []
        for tensor in concat.inputs:
            x = graph.tensors[tensor]
            own = qparams.channels(slice(start, start := start + x.channels))
            parts.append(edit.add(quantize, Quantize(), [tensor], Tensor(x.shape, "uint8", own)))
        edit.add(quantize, concat.op, parts)
    return edit.result()
