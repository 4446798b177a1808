"""Finds the tensors whose range on the calibration data says nothing of their real one."""

from collections.abc import Mapping

import numpy as np

from kquant.backend.calls import AffineCall
from kquant.backend.trace import Trace
from kquant.core import ops

_MASK_FILL = 1e4
"""The smallest that models use, as in `scores + (1 - mask) * -1e4`."""


def unranged_tensors(trace: Trace, ranges: Mapping[str, np.ndarray]) -> set[str]:
    """An additive mask is zero on rows with no padding, and so is a first recurrent state.
    Any int8 range for those, or for sums with them, would erase their later values."""
    graph = trace.graph
    found = {tensor for tensor, ends in ranges.items() if not ends.any()}
    for node in graph.nodes:
        call = trace.calls[node]
        is_mask = (
            isinstance(call, AffineCall)
            and any(isinstance(reader.op, ops.Add) for reader in graph.readers(node.output))
            and np.abs(call.factors()[0]).min() >= _MASK_FILL
        )
        hands_on = isinstance(node.op, (ops.Add, ops.Affine, ops.Concat, *ops.CARRIERS))
        if is_mask or (hands_on and not found.isdisjoint(node.inputs)):
            found.add(node.output)
    return found.intersection(ranges)
