"""Decides which nodes around the fused groups run on codes, and which tensors are only codes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal

from kquant import ops
from kquant.config import Settings
from kquant.graph import Graph, Node
from kquant.plan import Step
from kquant.planner.chains import Chain
from kquant.planner.cost import positions
from kquant.targets import Target

CARRIERS = (ops.Pad, ops.Pool, ops.Move, ops.Identity)
"""Ops whose output has their input's grid."""

ELEMENTWISE = (ops.Activation, ops.Affine, ops.Add, ops.Multiply, ops.GlobalMean)
"""Cheap float ops that are worth keeping between two 8-bit tensors."""

Demand = Literal["padded", "uniform", "summed"]
"""What a reader asks of a grid: a real zero to pad with, one scale, or a profile to share."""


class Placement:
    """Two sweeps: readers' wishes flow backward, then producers' types flow forward.

    Attributes:
        on_codes: The nodes that read codes.
        stored: The tensors that exist only as codes.
        narrow: The float tensors that elementwise ops make from codes.
        sources: For a tensor that is or may be codes, the tensors whose grids make up its own.
    """

    def __init__(
        self,
        graph: Graph,
        chains: Sequence[Chain],
        settings: Mapping[Node, Settings],
        target: Target,
    ) -> None:
        self.graph, self.settings, self.target = graph, settings, target
        self._chain_of = {node: chain for chain in chains for node in chain.nodes}
        self.static_chains = [
            chain
            for chain in chains
            if settings[chain.head].mode == "static" and chain.head.op.kind != "embedding"
        ]
        self.on_codes = {node for chain in self.static_chains for node in chain.nodes}
        self.stored: set[str] = set()
        self.narrow: set[str] = set()
        self.sources: dict[str, tuple[str, ...]] = {}
        self.demands: dict[str, set[Demand]] = defaultdict(set)
        self._unsigned: set[str] = set()
        self._near_int8: set[str] = set()
        self._before_int8: set[str] = set()
        for node in reversed(graph.nodes):
            self._pass_wishes_back(node)
        for node in graph.nodes:
            self._place(node)

    def sources_of(self, tensor: str) -> tuple[str, ...]:
        return self.sources.get(tensor, (tensor,))

    def _is_static(self, node: Node, kind: type | tuple[type, ...]) -> bool:
        """Whether `node` is a `kind`, outside every chain, that may join the int8 region."""
        return (
            isinstance(node.op, kind)
            and node not in self._chain_of
            and self.settings[node].mode == "static"
            and self.graph.tensors[node.output].dtype == "float32"
        )

    def _all_read_codes(self, tensor: str) -> bool:
        readers = self.graph.readers(tensor)
        return tensor not in self.graph.outputs and self.on_codes.issuperset(readers)

    def _pass_wishes_back(self, node: Node) -> None:
        if self._is_static(node, CARRIERS) and self._all_read_codes(node.output):
            self.on_codes.add(node)
        passes_through = self._is_static(node, (*CARRIERS, *ELEMENTWISE, ops.Concat)) or (
            isinstance(node.op, ops.Opaque) and node.op.is_light and len(node.inputs) == 1
        )
        if node in self.on_codes or (passes_through and node.output in self._near_int8):
            self._near_int8.update(node.inputs)
        if node in self.on_codes or self._before_int8.intersection(node.outputs):
            self._before_int8.update(node.inputs)
        for tensor in node.inputs:
            self.demands[tensor] |= self.demands_of(node, tensor)
            if self._is_static(node, (*CARRIERS, ops.Concat)):
                self.demands[tensor] |= self.demands[node.output]

    def demands_of(self, node: Node, tensor: str) -> set[Demand]:
        """What `node` itself asks of `tensor`, were it to read it as codes."""
        chain = self._chain_of.get(node)
        if chain and node in self.on_codes:
            if node is chain.head:
                return {"padded"} if node.op.pads else set()
            return {"summed"} if tensor == chain.summand else set()
        if isinstance(node.op, ops.Pad):
            return {"padded"}
        if isinstance(node.op, ops.Move) and not node.op.keeps_channels:
            return {"uniform"}
        return set()

    def _place(self, node: Node) -> None:
        chain = self._chain_of.get(node)
        if chain and node in self.on_codes:
            if node is chain.nodes[-1]:
                self._place_chain(chain)
        elif self._is_static(node, CARRIERS):
            if node in self.on_codes or node.input in self.stored:
                self._carry(node)
        elif self._is_static(node, ops.Concat) and self._can_join(node):
            self._carry(node)
        elif self._is_static(node, (*ELEMENTWISE, ops.Concat)):
            self._place_elementwise(node)

    def _carry(self, node: Node) -> None:
        self.on_codes.add(node)
        self.stored.add(node.output)
        self.sources[node.output] = sum(map(self.sources_of, node.inputs), ())
        if self._unsigned.issuperset(node.inputs):
            self._unsigned.add(node.output)

    def _can_join(self, concat: Node) -> bool:
        """Whether the inputs' grids, laid side by side, satisfy the readers."""
        demands = self.demands[concat.output]
        if demands == {"padded"}:
            return self._unsigned.issuperset(concat.inputs)
        return not demands and self.stored.issuperset(concat.inputs)

    def _place_chain(self, chain: Chain) -> None:
        output = chain.output
        if chain.summand or not self.target.has_float_outputs:
            stored = True
        elif positions(self.graph, output) == 1 or chain.head.op.kind == "dense":
            stored = self._all_read_codes(output)
        else:  # A feature map is large: write it as bytes unless it is a final result.
            stored = chain.clip is not None or output in self._before_int8
        if stored:
            self.stored.add(output)
            if chain.clip:
                self._unsigned.add(output)

    def _place_elementwise(self, node: Node) -> None:
        if not any(tensor in self.stored or tensor in self.narrow for tensor in node.inputs):
            return
        output = node.output
        goes_on = self.graph.sole_reader(output, ELEMENTWISE)
        ends_here = goes_on is None or goes_on in self.on_codes
        if ends_here and output in self._near_int8 and output not in self.graph.outputs:
            self.stored.add(output)
            if isinstance(node.op, ops.Activation) and node.op.is_clip:
                self._unsigned.add(output)
        else:
            self.narrow.add(output)
        if isinstance(node.op, ops.Concat) and self.target.has_float_outputs:
            self._round_once(node)

    def _round_once(self, concat: Node) -> None:
        """Let a conv that feeds only this float concat write straight onto the concat's grid."""
        for tensor in concat.inputs:
            producer = self.graph.producer(tensor)
            chain = self._chain_of.get(producer) if producer else None
            if chain and not chain.summand and not chain.clip and self.graph.sole_reader(tensor):
                self.stored.discard(tensor)

    def steps(self) -> tuple[Step, ...]:
        """Every node in exactly one step. A chain runs where its last node stood."""
        position = {node: index for index, node in enumerate(self.graph.nodes)}
        steps = []
        for node in self.graph.nodes:
            chain = self._chain_of.get(node)
            if chain is None and node in self.on_codes:
                steps.append(Step((position[node],), "static"))
            elif chain is None:
                steps.append(Step((position[node],), "float", self._why_float(node)))
            elif node is chain.nodes[-1]:
                chosen = self.settings[chain.head]
                mode = "weights_only" if chain.head.op.kind == "embedding" else chosen.mode
                members = tuple(position[member] for member in chain.nodes)
                steps.append(Step(members, mode, "", chosen.weight_bits, chosen.per_channel))
        return tuple(steps)

    def _why_float(self, node: Node) -> str:
        if isinstance(node.op, ops.Opaque):
            return node.op.reason
        if self.settings[node].mode == "float":
            return "kept in float by the config"
        if node.output in self.stored or node.output in self.narrow:
            return "elementwise, on 8-bit inputs"
        return "its input is float, and int8 would gain nothing"
