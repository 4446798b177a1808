"""Turns a placement into quantizer sites, each with the constraints that its readers set."""

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np

from kquant import ops
from kquant.graph import Graph
from kquant.numerics import MAX_CODE
from kquant.plan import Role, Site, ZeroPoint
from kquant.planner.placement import Demand, Placement


def choose_sites(placement: Placement, channel_scales: bool) -> tuple[Site, ...]:
    """All the sites, each after the one that it follows."""
    graph = placement.graph
    demands = _demands_on_sources(placement)
    sites: dict[str, Site] = {}
    for tensor, role in _roles(placement).items():
        uniform = (
            not channel_scales
            or "uniform" in demands[tensor]
            or graph.tensors[tensor].shape[-1:] in ((None,), ())
        )
        zero_point = _zero_point(graph, tensor, demands[tensor])
        site = Site(tensor, role, _bounds(graph, tensor), zero_point, uniform)
        if role == "shared" and not uniform and "summed" not in demands[tensor]:
            site = replace(site, pixels=_pixels(graph, tensor))
        sites[tensor] = site
    _share_profiles(placement, sites)
    return tuple(sorted(sites.values(), key=lambda site: site.follows is not None))


def _roles(placement: Placement) -> dict[str, Role]:
    graph, chains = placement.graph, placement.static_chains
    inner = {node.output for chain in chains for node in chain.nodes[:-1]}
    partials = {chain.partial for chain in chains}
    watched = placement.narrow | {chain.output for chain in chains}
    watched |= _gates(placement, watched)
    roles: dict[str, Role] = {}
    for tensor in (*graph.inputs, *(tensor for node in graph.nodes for tensor in node.outputs)):
        if tensor in partials:
            roles[tensor] = "observed" if placement.target.fuses_add else "stored"
        elif tensor in inner or tensor in placement.sources:
            continue
        elif tensor in placement.stored:
            roles[tensor] = "stored"
        elif placement.on_codes.intersection(graph.readers(tensor)):
            roles[tensor] = "shared"
        elif tensor in watched:
            roles[tensor] = "observed"
    return roles


def _gates(placement: Placement, watched: set[str]) -> set[str]:
    """Activations of unrounded int8 results, such as the gate of a squeeze-excite block."""
    return {
        node.output
        for node in placement.graph.nodes
        if isinstance(node.op, ops.Activation) and node.input in watched
    }


def _demands_on_sources(placement: Placement) -> dict[str, set[Demand]]:
    demands: dict[str, set[Demand]] = defaultdict(set)
    for node in placement.on_codes:
        for tensor in node.inputs:
            if asked := placement.demands_of(node, tensor):
                for source in placement.sources_of(tensor):
                    demands[source] |= asked
    for chain in placement.static_chains:
        if chain.summand:
            demands[chain.output].add("summed")
        # One scale for the weights would be pointless under an output that has many.
        if not placement.settings[chain.head].per_channel:
            demands[chain.output].add("uniform")
        # Followers scale a shared profile, and only a flat one saturates at 6 everywhere.
        if chain.summand and chain.clip and chain.clip.name == "relu6":
            demands[chain.output].add("uniform")
    return demands


def _zero_point(graph: Graph, tensor: str, demands: set[Demand]) -> ZeroPoint:
    if "padded" not in demands:
        return "channel"
    # Kernels pad with code 0, which is a real zero in int8. But they only sum uint8, and a swish
    # would waste half of int8; those tensors get a free zero point, and are padded beforehand.
    is_lopsided = graph.producer(tensor, ops.Activation) is not None
    return "tensor" if "summed" in demands or is_lopsided else "middle"


def _bounds(graph: Graph, tensor: str) -> tuple[float | None, float | None]:
    """A relu bounds its output. Any activation bounds the part of its input that matters."""
    producer = graph.producer(tensor, ops.Activation)
    node = producer if producer and producer.op.is_clip else None
    node = node or graph.sole_reader(tensor, ops.Activation)
    low, high = node.op.live_range if node else (-math.inf, math.inf)
    return (None if math.isinf(low) else low, None if math.isinf(high) else high)


def _pixels(graph: Graph, tensor: str) -> tuple[tuple[float, ...], tuple[float, ...]] | None:
    """The fixed scale and offset that lead from a uint8 tensor to `tensor`, if there are any."""
    channels = graph.tensors[tensor].channels
    scale, offset = np.ones(channels), np.zeros(channels)
    while graph.tensors[tensor].dtype != "uint8":
        node = graph.producer(tensor, ops.Affine)
        if node is None or node.op.scale is None:
            return None
        scale, offset = scale * node.op.scale, offset + scale * node.op.offset
        tensor = node.input
    holds_zero = np.all(scale > 0) and np.all((offset <= 0) & (-offset <= MAX_CODE * scale))
    return (tuple(scale.tolist()), tuple(offset.tolist())) if holds_zero else None


def _share_profiles(placement: Placement, sites: dict[str, Site]) -> None:
    """A fused add takes one scalar for its summand, so a residual chain shares one profile."""
    families: dict[str, list[str]] = defaultdict(list)
    root_of: dict[str, str] = {}
    for chain in placement.static_chains:
        if chain.summand and chain.partial:
            (source,) = placement.sources_of(chain.summand)
            root = root_of[chain.output] = root_of.get(source, source)
            families[root] += [chain.partial, chain.output]
    tensors = placement.graph.tensors
    for root, followers in families.items():
        family = [root, *followers]
        if any(sites[t].uniform or tensors[t].channels != tensors[root].channels for t in family):
            sites.update({tensor: replace(sites[tensor], uniform=True) for tensor in family})
        else:
            sites.update({tensor: replace(sites[tensor], follows=root) for tensor in followers})
