"""Chooses, once, which layers fuse, which run in int8, and where tensors are quantized."""

from collections.abc import Sequence

from kquant.config import Config, Origin
from kquant.graph import Graph
from kquant.plan import Plan
from kquant.planner.chains import find_chains
from kquant.planner.placement import Placement
from kquant.planner.sites import choose_sites
from kquant.planner.waivers import waive_small
from kquant.targets import TARGETS


def plan(graph: Graph, origins: Sequence[Origin], config: Config) -> Plan:
    """Plan a traced graph. `origins` has one entry for each node."""
    target = TARGETS[config.target]
    settings = dict(zip(graph.nodes, config.settings(origins), strict=True))
    placement = Placement(graph, find_chains(graph, settings), settings, target)
    sites = choose_sites(placement, config.channel_scales)
    return Plan(placement.steps(), waive_small(placement, sites) if target.weighs_cost else sites)
