"""What to quantize, and how."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, dataclass, fields, replace
from fnmatch import fnmatchcase
from typing import Any

from kquant.core.errors import KQuantError
from kquant.core.targets import TARGETS

MODES = ("static", "dynamic", "weights_only", "float")
CALIBRATORS = ("auto", "minmax", "percentile", "mse", "entropy")


@dataclass(frozen=True)
class Rule:
    """Settings for some layers. What a rule leaves at None comes from the `Config`.

    Args:
        match: A layer class, a class name, or a layer name with shell wildcards. A rule that
            matches a block or a nested model applies to every layer inside it.
        mode: "static", "dynamic", "weights_only" or "float". Naming an int8 mode also
            overrides the cost rule that leaves tiny layers in float.
        weight_bits: 2 to 8.
        per_channel: One weight scale for each output channel, or one for the layer.
    """

    match: str | type
    mode: str | None = None
    weight_bits: int | None = None
    per_channel: bool | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.match, str | type):
            raise KQuantError(
                f"A Rule matches a name pattern or a layer class; received {self.match!r}. "
                "To pick one layer, pass its name."
            )
        _choose(self, "mode", (*MODES, None))
        _choose(self, "weight_bits", (*range(2, 9), None))
        _choose(self, "per_channel", (True, False, None))

    @property
    def pattern(self) -> str:
        return self.match if isinstance(self.match, str) else self.match.__name__

    def matches(self, names: Collection[str], classes: Collection[str]) -> bool:
        return (
            self.pattern in classes
            or self.pattern in names
            or any(fnmatchcase(name, self.pattern) for name in names)
        )


@dataclass(frozen=True)
class Origin:
    """Where a traced operation comes from: its layer and each block around that layer."""

    names: tuple[str, ...] = ()
    classes: frozenset[str] = frozenset()
    annotation: Rule | None = None


@dataclass(frozen=True)
class Settings:
    """What the config and its rules come to for one layer."""

    mode: str
    weight_bits: int
    per_channel: bool
    forced: bool


@dataclass(frozen=True)
class Config:
    """Options for `quantize_model`. The defaults suit every model.

    Args:
        target: The runtime that the simulation is exact for: "onednn", "onnx" or "litert".
        mode: "static" fixes activation ranges from data. "dynamic" finds them on each call
            and needs no data. "weights_only" shrinks the file and computes in float.
        rules: Exceptions for some layers. The first rule that matches a layer wins.
        weight_bits: 2 to 8. All run on the same int8 kernels.
        per_channel: One weight scale for each output channel, or one for each layer.
        reduce_range: Keep weights to 7 bits. No CPU needs it.
        force_int8: Quantize even the layers that are too small to gain speed.
        default_range: A (low, high) for every activation, to try speed without data.
        calibrator: How ranges are chosen: "minmax", "percentile", "mse", "entropy", or
            "auto" for whichever measures best on the calibration data.
        channel_scales: Allow activation scales and zero points that differ by channel.
        compensated_rounding: Allow rounding weights so that their errors cancel.
        bias_correction: Allow removing the mean error of each layer through its bias.
        learn_steps: Let training tune the step sizes by gradient descent.
    """

    target: str = "onednn"
    mode: str = "static"
    rules: Sequence[Rule] = ()
    weight_bits: int = 8
    per_channel: bool = True
    reduce_range: bool = False
    force_int8: bool = False
    default_range: tuple[float, float] | None = None
    calibrator: str = "auto"
    channel_scales: bool = True
    compensated_rounding: bool = True
    bias_correction: bool = True
    learn_steps: bool = True

    def __post_init__(self) -> None:
        _choose(self, "target", tuple(TARGETS))
        _choose(self, "mode", MODES)
        _choose(self, "weight_bits", tuple(range(2, 9)))
        _choose(self, "calibrator", CALIBRATORS)
        for switch in (field.name for field in fields(self) if field.type is bool):
            _choose(self, switch, (True, False))
        rules = tuple(self.rules) if isinstance(self.rules, Iterable) else (self.rules,)
        if not all(isinstance(rule, Rule) for rule in rules):
            raise KQuantError(f"`rules` must be a list of kquant.Rule; received {self.rules!r}.")
        object.__setattr__(self, "rules", rules)
        if self.default_range is not None:
            object.__setattr__(self, "default_range", _checked_range(self.default_range))

    def settings(self, origins: Sequence[Origin]) -> list[Settings]:
        """The settings of each traced operation. An annotation comes before every rule."""
        for rule in self.rules:
            if not any(rule.matches(origin.names, origin.classes) for origin in origins):
                raise KQuantError(
                    f"The rule for {rule.pattern!r} matches no layer. Correct or remove it; "
                    "`model.summary()` lists the layers' names and classes."
                )
        return [self._settings(origin) for origin in origins]

    def _settings(self, origin: Origin) -> Settings:
        matching = (rule for rule in self.rules if rule.matches(origin.names, origin.classes))
        rule = origin.annotation or next(matching, Rule("*"))
        bits = rule.weight_bits or self.weight_bits
        return Settings(
            mode=rule.mode or self.mode,
            weight_bits=min(bits, 7) if self.reduce_range else bits,
            per_channel=self.per_channel if rule.per_channel is None else rule.per_channel,
            forced=self.force_int8 or rule.mode is not None,
        )

    def precedes(self, other: "Config") -> bool:
        """Whether this is `other`, but for options that an earlier kquant did not have."""
        before = {field.name: field.metadata["before"] for field in fields(other) if field.metadata}
        theirs = other.to_dict()
        return all(
            value in (theirs[k], before.get(k, theirs[k])) for k, value in self.to_dict().items()
        )

    def to_dict(self) -> dict[str, Any]:
        rules = [replace(rule, match=rule.pattern) for rule in self.rules]
        return asdict(replace(self, rules=rules))

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Config":
        """An option that is newer than `stored` takes the "before" of its field's metadata:
        the value that matches how kquant behaved without it."""
        before = {field.name: field.metadata.get("before") for field in fields(cls)}
        if unknown := stored.keys() - before.keys():
            raise KQuantError(f"The model uses the option {min(unknown)!r}. Upgrade kquant.")
        return cls(**{**before, **stored, "rules": [Rule(**rule) for rule in stored["rules"]]})


def _choose(options: Rule | Config, name: str, choices: tuple[object, ...]) -> None:
    """Check an option, and swap a NumPy scalar for the plain value, which can be saved."""
    if (value := getattr(options, name)) not in choices:
        listed = ", ".join(repr(choice) for choice in choices if choice is not None)
        raise KQuantError(f"`{name}` must be one of {listed}; received {value!r}.")
    object.__setattr__(options, name, choices[choices.index(value)])


def _checked_range(value: Any) -> tuple[float, float]:
    try:
        low, high = map(float, value)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise KQuantError(
            f"`default_range` must be a finite (low, high) such as (-6, 6); received {value!r}."
        )
    return low, high
