"""Gathers light nodes into clusters, so that XLA compiles each lot as one program."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from kquant.converters.ir import Dequantize, IntLinear, Quantize
from kquant.core import Graph, Node, ops

_LIGHT = (Quantize, Dequantize, *ops.ELEMENTWISE, ops.Divide, ops.DynamicScale)


@dataclass(frozen=True, eq=False)
class Cluster:
    """Light nodes that are connected, with no heavy node on any path between two of them."""

    nodes: tuple[Node, ...]


def form_clusters(graph: Graph, joins: Callable[[Node], bool]) -> Graph:
    """Replace each connected group of the nodes that `joins` picks by one `Cluster` node."""
    light = set(filter(joins, graph.nodes))
    level = _levels(graph, light)
    members: dict[Node, list[Node]] = defaultdict(list)
    leader = _connected(graph, light, level)
    for node in graph.nodes:
        members[leader.get(node, node)].append(node)
    nodes = [
        _cluster(graph, group) if first in light else first
        for first, group in sorted(members.items(), key=lambda item: level[item[0]])
    ]
    return Graph(tuple(nodes), graph.tensors, graph.inputs, graph.outputs)


def is_light(graph: Graph, node: Node, moves_qvalues: bool) -> bool:
    """Whether it is bound by memory traffic. oneDNN's tensors are better moved by plain ops."""
    if isinstance(node.op, IntLinear):
        return node.op.input_scale is not None
    if moves_qvalues and isinstance(node.op, (*ops.CARRIERS, ops.Concat)):
        is_max_pool = isinstance(node.op, ops.Pool) and node.op.kind == "max"
        return not (is_max_pool or isinstance(node.op, ops.Rearrange))
    if isinstance(node.op, ops.Pad):
        return graph.producer(node.input, Quantize) is not None
    on_floats = graph.tensors[node.input].qparams is None
    if isinstance(node.op, ops.Move):
        return on_floats and isinstance(node.op, ops.Reshape | ops.Transpose | ops.Slice)
    if isinstance(node.op, ops.FloatFallback):
        return node.op.is_light or node.op.kind == "split"
    return isinstance(node.op, _LIGHT) or (on_floats and isinstance(node.op, ops.Concat))


def _levels(graph: Graph, light: set[Node]) -> dict[Node, int]:
    """Levels rise along every edge except between light nodes, so they give an order to run in."""
    level: dict[Node, int] = {}
    for node in graph.nodes:
        producers = filter(None, map(graph.producer, node.inputs))
        level[node] = max(
            (level[before] + (not (node in light and before in light)) for before in producers),
            default=0,
        )
    # Bytes are cheaper to hand on than floats, so work waits for its light readers.
    for node in reversed(graph.nodes):
        readers = [reader for tensor in node.outputs for reader in graph.readers(tensor)]
        can_wait = node in light and not isinstance(node.op, Quantize | ops.GlobalMean)
        if can_wait and readers and all(reader in light for reader in readers):
            level[node] = min(level[reader] for reader in readers)
    return level


def _connected(graph: Graph, light: set[Node], level: dict[Node, int]) -> dict[Node, Node]:
    """For each light node, one representative of its cluster."""
    leader: dict[Node, Node] = {}
    for start in graph.nodes:
        pending = [start] if start in light else []
        while pending:
            node = pending.pop()
            if node not in leader and node in light and level[node] == level[start]:
                leader[node] = start
                pending += filter(None, map(graph.producer, node.inputs))
                pending += [reader for tensor in node.outputs for reader in graph.readers(tensor)]
    return leader


def _cluster(graph: Graph, nodes: list[Node]) -> Node:
    inside, made = set(nodes), [tensor for node in nodes for tensor in node.outputs]
    read = dict.fromkeys(tensor for node in nodes for tensor in node.inputs)
    inputs = tuple(tensor for tensor in read if graph.producer(tensor) not in inside)
    outputs = tuple(
        t for t in made if t in graph.outputs or not inside.issuperset(graph.readers(t))
    )
    return Node(nodes[-1].name, Cluster(tuple(nodes)), inputs, outputs)
