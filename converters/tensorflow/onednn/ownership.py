"""Which residuals a conv may overwrite.

The Sum fusion writes its result into the residual's buffer, and crashes the process unless it
holds the only reference. Every residual that is not provably free by then gets copied.
"""

from collections import Counter

from kquant.converters.ir import IntLinear, is_int8_conv
from kquant.core import Graph, Node, ops


def owners(graph: Graph) -> set[Node]:
    """The convs that own their residual."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    # Grappler merges equal nodes, which gives one buffer the readers of both.
    twins = Counter(_signature(node) for node in graph.nodes if isinstance(node.op, IntLinear))
    has_fallback = any(isinstance(node.op, ops.FloatFallback) for node in graph.nodes)
    found = set()
    for node in graph.nodes:
        if not isinstance(node.op, IntLinear) or len(node.inputs) == 1:
            continue
        residual = node.inputs[1]
        producer = graph.producer(residual)
        if producer is None or not is_int8_conv(graph, producer) or twins[_signature(producer)] > 1:
            continue
        # A float fallback can turn a tensor of known shape into a constant.
        may_be_constant = has_fallback and None not in graph.tensors[residual].shape
        if may_be_constant or residual in graph.outputs or residual == node.input:
            continue
        others = {reader for reader in graph.readers(residual) if reader is not node}
        makes_no_alias = all(is_int8_conv(graph, r) or _pads_for_one(graph, r) for r in others)
        if makes_no_alias and _all_precede(graph, others, node, position):
            found.add(node)
    return found


def _pads_for_one(graph: Graph, node: Node) -> bool:
    """A pad of nothing hands on its input's buffer, which is safe if only a conv reads that."""
    conv = graph.sole_reader(node.output, IntLinear)
    return isinstance(node.op, ops.Pad) and conv is not None and node.output not in conv.inputs[1:]


def _signature(node: Node) -> int:
    return hash(node.op.weights.tobytes()[:4096])


def _all_precede(graph: Graph, nodes: set[Node], last: Node, position: dict[Node, int]) -> bool:
    """Whether `last` needs the result of each of `nodes`, so that they have finished."""
    earliest = min((position[node] for node in nodes), default=len(position))
    reached, pending = set(), [last]
    while pending:
        for tensor in pending.pop().inputs:
            producer = graph.producer(tensor)
            if producer and producer not in reached and position[producer] >= earliest:
                reached.add(producer)
                pending.append(producer)
    return nodes <= reached
