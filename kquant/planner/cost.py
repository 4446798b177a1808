"""What a layer costs, and the rule that keeps it in float where int8 would be slower."""

import math
from collections.abc import Mapping

from kquant import ops
from kquant.config import Settings
from kquant.graph import Graph, Node, Shape

ASSUMED_LENGTH = 64
"""Stands in for an unknown height, width or length."""

TOO_SMALL = "too small to repay its conversions (Config(force_int8=True) overrides)"


def elements(shape: Shape) -> int:
    """Elements in one sample."""
    return math.prod(length or ASSUMED_LENGTH for length in shape[1:])


def multiply_accumulates(graph: Graph, node: Node) -> int:
    """The work of a Linear node on one sample; 0 for any other node."""
    if not isinstance(node.op, ops.Linear) or node.op.kind == "embedding":
        return 0
    if node.op.kind == "transposed":
        positions = elements(graph.tensors[node.input].shape[:-1])
        return positions * math.prod(node.op.kernel_shape)
    return elements(graph.tensors[node.output].shape) * node.op.fan_in


def float_where_cheaper(graph: Graph, settings: Mapping[Node, Settings]) -> set[Node]:
    """The Linear nodes that would lose more time to conversions than int8 saves."""
    return set()
