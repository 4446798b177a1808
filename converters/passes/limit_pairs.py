"""Rounds again the channels whose sums could saturate without VNNI; see `qparams.PAIR_LIMIT`.

The simulation obeys the limit by itself, unless its plan comes from format 1.
"""

from dataclasses import replace

import numpy as np

from kquant.converters.ir import is_int8_linear
from kquant.core import Edit, Graph


def limit_pairs(graph: Graph) -> Graph:
    edit = Edit(graph)
    for node in graph.nodes:
        if is_int8_linear(graph, node) and node.op.can_saturate:
            overshoot = node.op.overshoot
            # Rounding can add one to a pair.
            factors = np.where(overshoot > 1, overshoot * 1.01, 1).astype(np.float32)
            weights = np.rint(node.op.weights / factors).astype(np.int8)
            op = replace(node.op, weights=weights, scale=node.op.scale * factors)
            edit.add(node, op, node.inputs)
    return edit.result()


def assert_exact(graph: Graph) -> None:
    """Emitters call it last, since a pass that moves weights could pair them anew."""
    for node in graph.nodes:
        saturates = is_int8_linear(graph, node) and node.op.can_saturate
        assert not saturates, f"the sums of layer {node.name!r} could saturate without VNNI"
