"""What each runtime can do, as far as the simulation needs to know."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """The runtime that a simulation is exact for. Any model still exports to any format.

    Attributes:
        fuses_add: A conv adds its residual before it rounds, not after.
        has_float_outputs: A conv hands float readers an unrounded result.
        weighs_cost: Layers too small to repay their conversions stay in float.
    """

    fuses_add: bool
    has_float_outputs: bool
    weighs_cost: bool


TARGETS = {
    "onednn": Target(fuses_add=True, has_float_outputs=True, weighs_cost=True),
    "onnx": Target(fuses_add=False, has_float_outputs=False, weighs_cost=False),
    "litert": Target(fuses_add=False, has_float_outputs=False, weighs_cost=False),
}
