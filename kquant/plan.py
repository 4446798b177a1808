"""The planner's decisions: training simulates them, and export carries them out."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

Role = Literal["stored", "shared", "observed"]

ZeroPoint = Literal["channel", "tensor", "middle"]
"""How free a signed tensor's zero point is: by channel, one for the tensor, or fixed at 128.
A tensor that is never negative always has zero point 0."""


@dataclass(frozen=True)
class Step:
    """Traced nodes that run as one.

    Attributes:
        nodes: Positions in the traced graph. Several make a fused group, whose first is Linear.
        mode: "static" reads codes. "dynamic" and "weights_only" read floats and have int8
            weights. "float" computes in float.
        reason: Why the step is not int8.
    """

    nodes: tuple[int, ...]
    mode: str
    reason: str = ""
    weight_bits: int = 8
    per_channel: bool = True


@dataclass(frozen=True)
class Site:
    """A place where a tensor gets a grid of its own.

    Attributes:
        role: "stored": only the codes exist. "shared": int8 readers get codes and float readers
            the unrounded tensor. "observed": nothing is rounded; the range is kept for runtimes
            that have no float form of the tensor.
        bounds: Values are clipped to these before their range is taken; None is no bound.
        uniform: One scale and one zero point serve every channel.
        follows: The site whose channel profile this one must share, because they are summed.
        pixels: The (scale, offset) by channel that made this tensor from uint8 values, which
            are then its codes.
        waived: Its readers are too small to gain on oneDNN, which skips this rounding.
    """

    tensor: str
    role: Role
    bounds: tuple[float | None, float | None] = (None, None)
    zero_point: ZeroPoint = "channel"
    uniform: bool = False
    follows: str | None = None
    pixels: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    waived: bool = False

    @property
    def rounds(self) -> bool:
        """Whether the simulation rounds here."""
        return self.role != "observed" and not self.waived


@dataclass(frozen=True)
class Plan:
    """Steps in an order that they can run in, and the sites among their tensors."""

    steps: tuple[Step, ...]
    sites: tuple[Site, ...]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_dict(stored: dict[str, Any]) -> "Plan":
        return Plan(
            tuple(Step(**_with_tuples(step)) for step in stored["steps"]),
            tuple(Site(**_with_tuples(site)) for site in stored["sites"]),
        )


def _with_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_tuples(item) for key, item in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list | tuple) else value
