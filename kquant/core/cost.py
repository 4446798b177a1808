"""Counts elements and multiply-accumulates."""

import math

from kquant.core import ops
from kquant.core.graph import Graph, Node, Shape

ASSUMED_LENGTH = 64
"""Stands in for an unknown height, width or length."""


def elements(shape: Shape) -> int:
    """Elements in one sample."""
    return math.prod(length or ASSUMED_LENGTH for length in shape[1:])


def positions(graph: Graph, tensor: str) -> int:
    """Channel vectors in one sample."""
    return elements(graph.tensors[tensor].shape[:-1])


def multiply_accumulates(graph: Graph, node: Node) -> int:
    """The work of a node of the traced or the integer graph, on one sample."""
    op = getattr(node.op, "linear", node.op)
    if isinstance(op, ops.FloatFallback):
        return op.work * positions(graph, node.output)
    if not isinstance(op, ops.Linear) or op.kind == "embedding":
        return 0
    tensor = node.input if op.kind == "transposed" else node.output
    return positions(graph, tensor) * math.prod(op.kernel_shape)
