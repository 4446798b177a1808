"""Quantize(Concat(a, b)) becomes Concat(Quantize(a), Quantize(b)), which moves bytes."""

from dataclasses import replace

from kquant import ops
from kquant.converters.ir import Quantize
from kquant.graph import Graph, Node, Tensor


def quantize_before_concat(graph: Graph) -> Graph:
    replacements, tensors = {}, {}
    for concat in graph.nodes:
        quantize = graph.sole_reader(concat.output, Quantize)
        if not (isinstance(concat.op, ops.Concat) and quantize):
            continue
        grid, start, parts = graph.grid(quantize.output), 0, []
        for index, tensor in enumerate(concat.inputs):
            source, name = graph.tensors[tensor], f"{quantize.output}_part{index}"
            channels = slice(start, start := start + source.channels)
            tensors[name] = Tensor(source.shape, "uint8", grid.channels(channels))
            parts.append(Node(quantize.name, Quantize(), (tensor,), (name,)))
        joined = tuple(part.output for part in parts)
        replacements[quantize] = [*parts, replace(concat, inputs=joined, outputs=quantize.outputs)]
    return graph.rewritten(replacements, tensors)
