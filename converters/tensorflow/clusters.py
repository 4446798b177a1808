"""Clusters the elementwise nodes between int8 kernels, so that XLA runs each lot in one pass."""

from collections import defaultdict
from dataclasses import dataclass

from kquant.converters.ir import Dequantize, IntLinear, Quantize
from kquant.core import Graph, Node, ops

_LIGHT = (Quantize, Dequantize, *ops.ELEMENTWISE, ops.Divide, ops.DynamicScale)


@dataclass(frozen=True, eq=False)
class Cluster:
    """Light nodes that are connected, with no heavy node on any path between two of them."""

    nodes: tuple[Node, ...]


def form_clusters(graph: Graph) -> Graph:
    """Replace each group by one node whose op is a `Cluster`."""
    level = _levels(graph)
    members: dict[Node, list[Node]] = defaultdict(list)
    leader = _connected(graph, level)
    for node in graph.nodes:
        members[leader.get(node, node)].append(node)
    nodes = [
        _cluster(graph, group) if _is_light(graph, first) else first
        for first, group in sorted(members.items(), key=lambda item: level[item[0]])
    ]
    return Graph(tuple(nodes), graph.tensors, graph.inputs, graph.outputs)


def _is_light(graph: Graph, node: Node) -> bool:
    if isinstance(node.op, IntLinear):
        return node.op.input_scale is not None
    if isinstance(node.op, ops.Pad):
        return graph.producer(node.input, Quantize) is not None
    on_floats = graph.tensors[node.input].qparams is None
    if isinstance(node.op, ops.Move):
        return on_floats and isinstance(node.op, ops.Reshape | ops.Transpose | ops.Slice)
    if isinstance(node.op, ops.FloatFallback):
        return node.op.is_light or node.op.kind == "split"
    return isinstance(node.op, _LIGHT) or (on_floats and isinstance(node.op, ops.Concat))


def _levels(graph: Graph) -> dict[Node, int]:
    """Levels rise along every edge except between light nodes, so they give an order to run in."""
    level: dict[Node, int] = {}
    for node in graph.nodes:
        producers = filter(None, map(graph.producer, node.inputs))
        is_light = _is_light(graph, node)
        level[node] = max(
            (level[before] + (not (is_light and _is_light(graph, before))) for before in producers),
            default=0,
        )
    # Bytes are cheaper to hand on than floats, so work waits for its light readers.
    for node in reversed(graph.nodes):
        readers = [reader for tensor in node.outputs for reader in graph.readers(tensor)]
        can_wait = _is_light(graph, node) and not isinstance(node.op, Quantize | ops.GlobalMean)
        if can_wait and readers and all(_is_light(graph, reader) for reader in readers):
            level[node] = min(level[reader] for reader in readers)
    return level


def _connected(graph: Graph, level: dict[Node, int]) -> dict[Node, Node]:
    """For each light node, one representative of its cluster."""
    leader: dict[Node, Node] = {}
    for start in graph.nodes:
        pending = [start] if _is_light(graph, start) else []
        while pending:
            node = pending.pop()
            if node not in leader and _is_light(graph, node) and level[node] == level[start]:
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
