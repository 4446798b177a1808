"""What a layer costs, and the rule that keeps it in float where int8 would be slower."""

import math

from kquant import ops
from kquant.graph import Graph, Node, Shape

ASSUMED_LENGTH = 64
"""Stands in for an unknown height, width or length."""

SMALL_ALONE = 1 << 12
SMALL_BETWEEN_MAPS = 1 << 18
"""Multiply-accumulates below which a layer on one vector a sample is too small for int8.
Between two feature maps, as in squeeze-excite, a float one also merges with its neighbours."""

TOO_SMALL = "too small to repay its conversions; int8 weights (Config(force_int8=True) overrides)"


def elements(shape: Shape) -> int:
    """Elements in one sample."""
    return math.prod(length or ASSUMED_LENGTH for length in shape[1:])


def positions(graph: Graph, tensor: str) -> int:
    """Channel vectors in one sample."""
    return elements(graph.tensors[tensor].shape[:-1])


def multiply_accumulates(graph: Graph, node: Node) -> int:
    """The work of a Linear node on one sample; 0 for any other node."""
    if not isinstance(node.op, ops.Linear) or node.op.kind == "embedding":
        return 0
    tensor = node.input if node.op.kind == "transposed" else node.output
    return positions(graph, tensor) * math.prod(node.op.kernel_shape)


def too_small(graph: Graph) -> set[Node]:
    """The Linear nodes that would lose more time to conversions than int8 saves."""
    small = set()
    before_maps: set[str] = set()
    for node in reversed(graph.nodes):
        feeds_map = node.output in before_maps
        if feeds_map or positions(graph, node.output) > 1:
            before_maps.update(node.inputs)
        if not isinstance(node.op, ops.Linear) or node.op.pads or node.op.groups > 1:
            continue
        is_vector = graph.tensors[node.input].is_static and positions(graph, node.input) == 1
        limit = SMALL_BETWEEN_MAPS if feeds_map else SMALL_ALONE
        if is_vector and multiply_accumulates(graph, node) < limit:
            small.add(node)
    return small
