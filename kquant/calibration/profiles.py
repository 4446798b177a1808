"""Channel profiles: how much finer than its tensor's widest channel each channel's scale is.

A scale fitted to a channel's own range rounds best, but clips what calibration did not see, and
a channel that seldom fires has shown little. So a channel gets a fine scale only as far as its
rounding error matters: each is widened until it adds the same small noise to the outputs.

`slack` is how much that widening raises the rounding noise in all; 1 doubles it.
An infinite slack stands for one scale a tensor.
"""

import math
from collections.abc import Mapping

import numpy as np
from scipy.optimize import brentq

from kquant import ops
from kquant.graph import Graph
from kquant.layers.fake_quantize import FakeQuantize
from kquant.planner.cost import positions

MOST_HEADROOM = 2.0
"""A channel is never widened past this many times its tensor's widest."""

DOUBT = 0.25
"""A tensor's allowance falls with this power of its positions: many tell more about a range."""


def channel_profiles(
    graph: Graph,
    quantizers: Mapping[str, FakeQuantize],
    sensitivities: Mapping[str, np.ndarray],
    slack: float,
) -> dict[str, np.ndarray]:
    """Each family's widths as shares of its widest range, by its first member's tensor."""
    roots = {tensor: q for tensor, q in quantizers.items() if q.family.members[0] is q}
    shares = {tensor: root.shares().numpy() for tensor, root in roots.items()}
    widest = {tensor: _widest_of_branch(graph, tensor, share) for tensor, share in shares.items()}
    if math.isinf(slack):
        return widest
    profiles = {tensor: np.sqrt(share * widest[tensor]) for tensor, share in shares.items()}
    noise = {t: _noise_at_widest(root, sensitivities) for t, root in roots.items()}
    noise = {tensor: each for tensor, each in noise.items() if each.any()}
    if not noise:
        return profiles
    cost = np.concatenate(list(noise.values()))
    least = np.concatenate([shares[tensor] for tensor in noise])
    most = np.concatenate(
        [np.minimum(widest[t] * MOST_HEADROOM, _ceiling(roots[t])) for t in noise]
    )
    evidence = [positions(graph, tensor) for tensor in noise]
    sizes = [len(each) for each in noise.values()]
    reluctance = np.maximum(cost, cost.max() * 1e-20) * np.repeat(evidence, sizes) ** DOUBT

    def widths(log_allowance: float) -> np.ndarray:
        return np.clip(np.sqrt(np.exp(log_allowance) / reluctance), least, most)

    def overspend(log_allowance: float) -> float:
        return cost @ widths(log_allowance) ** 2 / (cost @ least**2) - 1 - slack

    low, high = np.log(reluctance.min()) - 20, np.log(reluctance.max()) + 2
    chosen = widths(brentq(overspend, low, high) if overspend(high) > 0 else high)
    return profiles | dict(zip(noise, np.split(chosen, np.cumsum(sizes)[:-1]), strict=True))


def _widest_of_branch(graph: Graph, tensor: str, shares: np.ndarray) -> np.ndarray:
    """For each channel, its tensor's widest share. A concat's branches count as tensors apart."""
    concat = graph.producer(tensor, ops.Concat)
    sizes = (
        [graph.tensors[branch].channels for branch in concat.inputs] if concat else [len(shares)]
    )
    return np.repeat(np.maximum.reduceat(shares, np.cumsum([0, *sizes[:-1]])), sizes)


def _ceiling(root: FakeQuantize) -> float:
    """No scale may reach past a relu6's bound, and all of a tensor's would shrink to see to it."""
    floor, ceiling = root.site.bounds
    widest = float(root.ranges.numpy().max())
    return ceiling / widest if floor == 0 and ceiling and widest else math.inf


def _noise_at_widest(root: FakeQuantize, sensitivities: Mapping[str, np.ndarray]) -> np.ndarray:
    """What each channel of a family would add to the outputs on the widest one's scale."""
    noise = np.zeros(root.channels)
    for member in root.family.members:
        widest = float(np.diff(member.ranges.numpy(), axis=0).max())
        noise += widest**2 * sensitivities.get(member.site.tensor, 0.0)
    return np.full_like(noise, noise.mean()) if root.site.uniform else noise
