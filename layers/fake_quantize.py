"""The activation quantizer."""

from dataclasses import dataclass, field, replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kquant.layers import ranges
from kquant.layers.rounding import maybe_compiled, snap
from kquant.layers.state import StatefulLayer, is_replicated, is_set, widest_of_replicas
from kquant.numerics import MAX_CODE, Grid
from kquant.plan import Site

UNSET, ASSUMED, MEASURED = 0.0, 1.0, 2.0
"""Where the ranges came from: nowhere yet, `Config.default_range`, or data."""

UNCALIBRATED_STEP = 2.0**-60
"""So fine that rounding changes nothing."""


@dataclass
class Family:
    """Quantizers that share the channel profile of the first one."""

    members: list["FakeQuantize"] = field(default_factory=list)


@keras.saving.register_keras_serializable("kquant")
class FakeQuantize(StatefulLayer):
    """Rounds a tensor to 8 bits and back, with straight-through gradients.

    Its ranges come from calibration or else from the first training batch, and then follow the
    training data until they are frozen. Until it has ranges it does not round.

    Args:
        per_channel: Let the scale and the zero point differ along the last axis.
        learn_step: Let gradient descent widen or narrow the ranges.
    """

    def __init__(
        self,
        per_channel: bool = False,
        learn_step: bool = False,
        *,
        site: Site | None = None,
        family: Family | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.supports_masking = True
        self.site = site or Site("", "stored", uniform=not per_channel)
        self.learn_step = learn_step and self.site.rounds and not self.site.pixels
        self.family = family or Family()
        self.family.members.append(self)

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        self.channels = (input_shape[-1] or 1) if input_shape else 1
        self.ranges = self.add_state("ranges", (2, self.channels))
        self.step = self.add_state("step", value=UNCALIBRATED_STEP)
        self.zero_point = self.add_state("zero_point", (self.channels,))
        self.evidence = self.add_state("evidence", value=UNSET)
        self.frozen = self.add_state("frozen")
        self.clipped = self.add_state("clipped")
        if self.family.members[0] is self:
            self.profile = self.add_state("profile", (self.channels,), value=1.0)
        if self.learn_step:
            self.log_gain = self.add_weight(shape=(), initializer="zeros", name="log_gain")
        if self.site.pixels:
            self._take_pixels_as_codes(*map(np.asarray, self.site.pixels))

    def _take_pixels_as_codes(self, scale: np.ndarray, offset: np.ndarray) -> None:
        self.step.assign(scale.max())
        self.profile.assign(scale / scale.max())
        self.zero_point.assign(np.rint(-offset / scale))
        self.ranges.assign([offset, offset + MAX_CODE * scale])
        self.evidence.assign(MEASURED)

    @property
    def scale(self) -> tf.Tensor:
        return self.step * self.family.members[0].profile

    @property
    def shift(self) -> np.ndarray | None:
        """What is added to put rescaled pixels exactly on the grid. Readers take it off again."""
        if not self.site.pixels:
            return None
        scale, offset = map(np.asarray, self.site.pixels)
        return (-offset - np.rint(-offset / scale) * scale).astype(np.float32)

    def grid(self) -> Grid:
        return Grid.of(self.scale.numpy(), self.zero_point.numpy())

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        x = tf.cast(inputs, tf.float32)
        compile = bool(training) and None not in x.shape[1:]
        if self.site.pixels:
            x += self.shift
        elif training and self.trainable:
            self._follow(tf.stop_gradient(x), compile)
        if not self.site.rounds:
            return inputs
        log_gain = self.log_gain * (1 - self.frozen) if training and self.learn_step else None
        bounds = self.site.bounds if training else None
        y, *rate = snap(x, self.scale, *self.limits(), bounds, log_gain, compile)
        if training:  # One sample is cheap, and enough to log.
            self.clipped.assign(tf.stop_gradient(rate[0]))
        return tf.cast(y, inputs.dtype)

    def limits(self) -> tuple[tf.Tensor, tf.Tensor]:
        """The lowest and highest value of each channel that the grid holds."""
        # A relu that saturation stands in for must hold before calibration too.
        floor, ceiling = self.site.bounds if self.site.bounds[0] == 0 else (None, None)
        scale, calibrated = self.scale, self.evidence.value > UNSET
        low = tf.where(calibrated, -self.zero_point * scale, -np.inf if floor is None else 0.0)
        return low, tf.where(calibrated, low + MAX_CODE * scale, ceiling or np.inf)

    def reset(self, new_ranges: tf.Tensor) -> None:
        """Forget what was learned and take these ranges. `refit` must follow."""
        self.ranges.assign(ranges.bounded(self.site, new_ranges))
        if self.learn_step:
            self.log_gain.assign(0.0)

    def shares(self) -> tf.Tensor:
        """The narrowest profile that the family's ranges allow."""
        return ranges.shares([(member.site, member.ranges.value) for member in self.family.members])

    def refit(self, profile: tf.Tensor | None = None, evidence: float = MEASURED) -> None:
        """Set the grid from the ranges, and the family's profile if one is given."""
        profile = self.family.members[0].profile.value if profile is None else profile
        grid = ranges.fit(self.site, self.ranges.value, profile, self._log_gain())
        self._assign(profile, *grid, evidence)

    def _log_gain(self) -> tf.Tensor:
        return tf.convert_to_tensor(self.log_gain if self.learn_step else 0.0)

    def _assign(self, profile: Any, step: Any, zero_point: Any, evidence: float = MEASURED) -> None:
        self.family.members[0].profile.assign(profile)
        self.step.assign(step)
        self.zero_point.assign(zero_point)
        self.evidence.assign(evidence)

    def _follow(self, x: tf.Tensor, compile: bool) -> None:
        """Move the ranges toward this batch's, unless they are frozen."""
        measured = tf.equal(self.evidence.value, MEASURED)
        moves = ~(is_set(self.frozen) & measured)
        if is_replicated():  # Replicas cannot exchange values inside a branch.
            x = widest_of_replicas(maybe_compiled(ranges.extremes, compile)(x, self.channels))

        def update() -> None:
            seen = x if compile else ranges.extremes(x, self.channels)  # Of a fixed shape.
            root = self.family.members[0]
            members = self.family.members if root is self else [self]
            sites = tuple(_nameless(member.site) for member in members)
            state = [tf.convert_to_tensor(member.ranges) for member in members]
            profile = tf.convert_to_tensor(root.profile)
            moved, *grid = maybe_compiled(ranges.advance, compile=True)(
                sites, state, seen, measured, profile, root is self, self._log_gain()
            )
            self.ranges.assign(moved)
            self._assign(*grid)

        tf.cond(moves, update, lambda: None)

    def clipping_rate(self, x: tf.Tensor) -> tf.Tensor:
        """See `ranges.clipping_rate`."""
        return ranges.clipping_rate(self.site.bounds, x, self.scale, *self.limits())

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        own = {"per_channel": not self.site.uniform, "learn_step": self.learn_step}
        return {"name": self.name, "trainable": self.trainable, **own}


_NAMELESS_SITES: dict[Site, Site] = {}


def _nameless(site: Site) -> Site:
    """One object for all sites whose ranges move alike, so that they share a compiled function.

    It is kept for good, because `tf.function` forgets a trace once an argument is freed.
    """
    nameless = replace(site, tensor="", role="stored", follows=None, waived=False)
    return _NAMELESS_SITES.setdefault(nameless, nameless)
