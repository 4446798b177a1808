"""Chooses, once, which layers fuse, which run in int8, and where tensors are quantized."""

from collections.abc import Sequence

from kquant.config import Config, Origin
from kquant.graph import Graph
from kquant.plan import Plan
from kquant.planner.chains import find_chains
from kquant.planner.cost import float_where_cheaper
from kquant.planner.placement import Placement
from kquant.planner.sites import choose_sites
from kquant.targets import TARGETS


def plan(graph: Graph, origins: Sequence[Origin], config: Config) -> Plan:
    """Plan a traced graph. `origins` has one entry for each node."""
    target = TARGETS[config.target]
    settings = dict(zip(graph.nodes, config.settings(origins), strict=True))
    too_small = float_where_cheaper(graph, settings) if target.weighs_cost else set()
    chains = find_chains(graph, settings, too_small)
    placement = Placement(graph, chains, settings, target)
    return Plan(placement.steps(too_small), choose_sites(placement, config.channel_scales))
