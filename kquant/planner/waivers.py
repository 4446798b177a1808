"""Applies the cost rule: oneDNN skips the rounding in front of layers too small to gain.

The sites stay in the plan with their ranges, so ONNX and LiteRT files are still fully integer.
"""

from dataclasses import replace

from kquant import ops
from kquant.plan import Site
from kquant.planner.cost import too_small
from kquant.planner.placement import Placement


def waive_small(placement: Placement, sites: tuple[Site, ...]) -> tuple[Site, ...]:
    graph, small = placement.graph, too_small(placement.graph)
    chain_of = {chain.output: chain for chain in placement.static_chains}
    cheap = {
        chain.head
        for chain in placement.static_chains
        if chain.head in small and not chain.summand and not placement.settings[chain.head].forced
    }
    waived: set[str] = set()

    def only_cheap_readers(tensor: str) -> bool:
        readers = placement.on_codes.intersection(graph.readers(tensor))
        return bool(readers) and all(
            reader in cheap
            or (
                isinstance(reader.op, ops.Move | ops.Identity) and only_cheap_readers(reader.output)
            )
            for reader in readers
        )

    for site in sites:
        chain = chain_of.get(site.tensor)
        # A real int8 kernel writes codes for free, so its readers may as well take them.
        comes_as_float = chain is None or placement.sources_of(chain.head.input)[0] in waived
        if comes_as_float and not site.pixels and only_cheap_readers(site.tensor):
            waived.add(site.tensor)
    return tuple(replace(site, waived=site.tensor in waived) for site in sites)
