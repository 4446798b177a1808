"""Finds the fused groups: one chain with optional slots.

    conv or dense -> batch norm and other affine layers -> dropout -> add -> relu

A pad in front needs no slot: it runs in int8, and a pass folds it into the conv's padding.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from kquant.core import Graph, Node, ops
from kquant.core.config import Settings


@dataclass(frozen=True, eq=False)
class Chain:
    """A Linear node and what fuses onto it.

    Attributes:
        pre_add: The conv's side of the residual add.
        residual: The other side.
    """

    nodes: tuple[Node, ...]
    pre_add: str | None = None
    residual: str | None = None

    @property
    def head(self) -> Node:
        return self.nodes[0]

    @property
    def output(self) -> str:
        return self.nodes[-1].output

    @property
    def clip(self) -> ops.Activation | None:
        last = self.nodes[-1].op
        return last if isinstance(last, ops.Activation) else None


def find_chains(graph: Graph, settings: Mapping[Node, Settings], exposed: set[str]) -> list[Chain]:
    """The chain of every Linear node that has int8 weights, in the order that they end."""
    free = {node for node in graph.nodes if settings[node].mode != "float"}
    # A fused add writes only uint8.
    free -= {node for node in free if isinstance(node.op, ops.Add) and node.output in exposed}
    chains = []
    # Last first: where two convs meet in one add, the later one takes it.
    for node in reversed(graph.nodes):
        if isinstance(node.op, ops.Linear) and node in free:
            chains.append(_match(graph, node, free, settings[node].mode))
    ending_at = {chain.nodes[-1]: chain for chain in chains}
    return [ending_at[node] for node in graph.nodes if node in ending_at]


def _match(graph: Graph, head: Node, free: set[Node], mode: str) -> Chain:
    chain, pre_add, residual = [head], None, None

    def following(kind: type) -> Node | None:
        node = graph.sole_reader(chain[-1].output, kind)
        return node if node in free else None

    def take(node: Node) -> None:
        chain.append(node)
        free.remove(node)

    if head.op.kind == "embedding":
        return Chain((head,))
    while node := following(ops.Affine):
        if node.op.is_batch_norm and any(taken.op.is_batch_norm for taken in chain[1:]):
            break
        take(node)
    if mode != "static":
        return Chain(tuple(chain))
    while node := following(ops.Identity):
        take(node)
    if (node := following(ops.Add)) and _can_sum(graph, head.op, node):
        pre_add = chain[-1].output
        (residual,) = set(node.inputs) - {pre_add}
        take(node)
    if (node := following(ops.Activation)) and node.op.is_clip:
        take(node)
    return Chain(tuple(chain), pre_add, residual)


def _can_sum(graph: Graph, linear: ops.Linear, add: Node) -> bool:
    """Only plain and depthwise convs add a residual, and they do not broadcast it."""
    left, right = (graph.tensors[tensor] for tensor in add.inputs)
    plain = linear.kind == "depthwise" or (linear.kind == "conv" and linear.groups == 1)
    # The two sides share equalization factors, which would ruin the narrow channels of a swish.
    terms = filter(None, (graph.producer(tensor, ops.Activation) for tensor in add.inputs))
    return plain and left == right and all(term.op.is_clip for term in terms)
