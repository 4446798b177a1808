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
            # Rounding can add almost two to a pair.
            factors = np.where(overshoot > 1, overshoot * 1.01, 1).astype(np.float32)
            weights = _rounded_without_bias(node.op.weights / factors)
            op = replace(node.op, weights=weights, scale=node.op.scale * factors)
            edit.add(node, op, node.inputs)
    return edit.result()


def _rounded_without_bias(weights: np.ndarray) -> np.ndarray:
    """As in SQuant: the weights nearest a tie round the other way, until a channel's errors add up
    to nothing. Inputs after a relu have a large mean, which that sum would multiply."""
    columns = weights.reshape(-1, weights.shape[-1])
    rounded = np.rint(columns)
    shortfall = np.rint((columns - rounded).sum(0))
    ranks = np.argsort(np.argsort((rounded - columns) * np.sign(shortfall), 0), 0)
    rounded += np.sign(shortfall) * (ranks < np.abs(shortfall))
    return rounded.reshape(weights.shape).astype(np.int8)


def assert_exact(graph: Graph) -> None:
    """Emitters call it last, since a pass that moves weights could pair them anew."""
    for node in graph.nodes:
        saturates = is_int8_linear(graph, node) and node.op.can_saturate
        assert not saturates, f"the sums of layer {node.name!r} could saturate without VNNI"
