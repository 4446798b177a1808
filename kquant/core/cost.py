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
        # A recurrent layer works at each step of its input, even if it returns only the last.
        is_sequence = len(graph.tensors[node.input].shape) == 3
        return op.weight_count * positions(graph, node.input if is_sequence else node.output)
    if not isinstance(op, ops.Linear) or op.kind == "embedding":
        return 0
    tensor = node.input if op.kind == "transposed" else node.output
    return positions(graph, tensor) * math.prod(op.kernel_shape)


def batch_size(graph: Graph, most_elements: int = 1 << 23) -> int:
    """The largest power of two, up to 32, that keeps a batch's largest tensor within a size."""
    largest = max(elements(tensor.shape) for tensor in graph.tensors.values())
    return min(1 << max((most_elements // largest).bit_length() - 1, 0), 32)


def check_size(graph: Graph) -> int:
    """How many samples an export is checked on: more where they are small or give few values."""
    values = min(elements(graph.tensors[tensor].shape) for tensor in graph.outputs)
    return max(batch_size(graph, 1 << (22 if values >= 64 else 24)), 4)
