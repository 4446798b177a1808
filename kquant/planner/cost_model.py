"""The cost rule: oneDNN skips the quantizer in front of a layer too small to gain from int8.

The quantizer stays in the plan with its range, so ONNX and LiteRT files are still fully integer.
"""

from dataclasses import replace

from kquant.core import Graph, Node, QuantizerSpec, ops
from kquant.core.cost import multiply_accumulates, positions
from kquant.planner.placement import Placement

SMALL_ALONE = 1 << 12
SMALL_BETWEEN_MAPS = 1 << 18
"""Multiply-accumulates below which a layer on one vector a sample is too small for int8.
Between two feature maps, as in squeeze-excite, a float one also merges with its neighbours.
Tuned on the small MLP and EfficientNet of benchmarks/sweep.py."""

TOO_SMALL = "too small to repay its conversions; int8 weights (Config(force_int8=True) overrides)"


def skip_small_layers(
    placement: Placement, specs: tuple[QuantizerSpec, ...]
) -> tuple[QuantizerSpec, ...]:
    graph, small = placement.graph, _too_small(placement.graph)
    chain_of = {chain.output: chain for chain in placement.static_chains}
    cheap = {
        chain.head
        for chain in placement.static_chains
        if chain.head in small and not chain.residual and not placement.settings[chain.head].forced
    }
    skipped: set[str] = set()

    def only_cheap_readers(tensor: str) -> bool:
        readers = placement.int8_nodes.intersection(graph.readers(tensor))
        return bool(readers) and all(
            reader in cheap
            or (
                isinstance(reader.op, ops.Move | ops.Identity) and only_cheap_readers(reader.output)
            )
            for reader in readers
        )

    for spec in specs:
        chain = chain_of.get(spec.tensor)
        # A real int8 kernel quantizes its result for free, so its readers may as well take that.
        comes_as_float = chain is None or placement.sources_of(chain.head.input)[0] in skipped
        if comes_as_float and not spec.pixels and only_cheap_readers(spec.tensor):
            skipped.add(spec.tensor)
    return tuple(replace(spec, skipped=spec.tensor in skipped) for spec in specs)


def _too_small(graph: Graph) -> set[Node]:
    """The Linear nodes that would lose more time to conversions than int8 saves."""
    small = set()
    before_maps: set[str] = set()
    for node in reversed(graph.nodes):
        feeds_map = node.output in before_maps
        if feeds_map or positions(graph, node.output) > 1:
            before_maps.update(node.inputs)
        if not isinstance(node.op, ops.Linear) or node.op.pads or node.op.groups > 1:
            continue
        is_vector = graph.tensors[node.input].is_static and positions(graph, node.input) == 1
        limit = SMALL_BETWEEN_MAPS if feeds_map else SMALL_ALONE
        if is_vector and multiply_accumulates(graph, node) < limit:
            small.add(node)
    return small
