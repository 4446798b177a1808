"""`prune`: couple channels, rank them, choose widths, refit and rebuild."""

import heapq
import itertools
import math
import random
import warnings
from collections.abc import Sequence
from functools import partial
from numbers import Real
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from rich.progress import Progress

from kquant.backend.copying import copy_model
from kquant.backend.data import Batch
from kquant.backend.inference import infer
from kquant.core import Config, KQuantError, Rule, first_line, pack
from kquant.core.blame import culprits
from kquant.core.cost import batch_size
from kquant.core.graph import Shape
from kquant.core.terminal import progress
from kquant.model.wrapping import float_model, inputs_for
from kquant.pruning import report
from kquant.pruning.blocks import PruningJudge
from kquant.pruning.channels import find_channels
from kquant.pruning.latency import Latency
from kquant.pruning.ranking import rank
from kquant.pruning.rebuilding import Rebuilder
from kquant.pruning.refitting import refitted
from kquant.pruning.selection import allowed_widths, check_reachable, choose_widths
from kquant.tracing import trace

_FEWEST_SAMPLES, _MOST_SAMPLES, _ENOUGH_WORK = 128, 1024, 6e11
"""Between these counts, ranking reads as many samples as take this many multiply-accumulates."""
_REFIT_ELEMENTS = 3 << 24
"""In the largest tensor, for all the samples that refitting runs at once."""
_HELD_SHARE = 8
"""One in this many samples is held out for the report."""


def prune(
    model: keras.Model,
    data: Any,
    *,
    speedup: float = 2.0,
    rules: Sequence[Rule] = (),
    verbose: bool = True,
) -> keras.Model:
    """A float Keras model with fewer channels. `model` is left untouched.

    The result is close to `model`, and needs training to be as accurate.

    Args:
        model: A model as `quantize_model` takes it.
        data: Whatever `model.fit` or `model.predict` takes. Labels are ignored.
        speedup: How many times as fast its int8 export should be as `model`'s, on batches.
        rules: The layers that these match keep their weights, their inputs and their outputs.
        verbose: Print what each layer kept, and how well the result agrees with `model`.
    """
    if not isinstance(speedup, Real) or not 1 <= float(speedup) < math.inf:
        raise KQuantError(f"`speedup` must be a number from 1 up, such as 2; received {speedup!r}.")
    with progress() as bars:
        pruner = Pruner(model, data, rules, bars)
        masks, expected = pruner.choose(float(speedup))
        pruned = pruner.pruned(masks)
    if verbose:
        print(report.layer_table(list(pruner.channels.readers), masks))
        print(
            f"Kept {pruned.count_params() / pruner.trace.model.count_params():.0%} of the weights. "
            f"The int8 export should be {expected:.1f}x as fast.\n"
            f"{report.agreement(pruner.trace, pruned, pruner.held)}"
        )
    return pruned


class Pruner:
    """Works on a copy of the model, whose layers the result takes over.

    Attributes:
        held: Batches that only the report sees.
    """

    def __init__(self, model: Any, data: Any, rules: Sequence[Rule], bars: Progress) -> None:
        source, judge, self._bars = copy_model(float_model(model)), PruningJudge(), bars
        inputs, data = inputs_for(source, data)
        self.trace, _ = trace(source, inputs, judge)
        self.blocks, config = judge.blocks, Config(rules=rules)
        config.settings(self.trace.origins)  # Refuses a rule that matches nothing.
        protected = {
            node
            for node, origin in zip(self.trace.graph.nodes, self.trace.origins, strict=True)
            if any(rule.matches(origin.names, origin.classes) for rule in config.rules)
        }
        self.channels = find_channels(self.trace, self.blocks, protected)
        self._batches, self.held = self._sampled(data)
        self._shapes = self._measure_shapes()
        self.latency = Latency(self.trace, self.channels, self._shapes)

    def choose(self, speedup: float) -> tuple[dict[str, np.ndarray], float]:
        """For each tensor, the channels that stay; and the speed-up that this should give."""
        channels, latency = self.channels, self.latency
        check_reachable(latency, allowed_widths(channels), speedup, self.trace.graph)
        if speedup == 1:
            return channels.masks([]), 1.0
        batches = self._bars.track(self._batches, description="Ranking channels")
        rankings = rank(self.trace, channels, batches)
        fixed = {place for place, ranking in enumerate(rankings) if ranking is None}
        while True:
            ladders = allowed_widths(channels, fixed)
            check_reachable(latency, ladders, speedup, self.trace.graph)
            widths = choose_widths(latency, ladders, rankings, speedup)
            removed = {
                place: ranking.units[width:]
                for place, (ranking, width) in enumerate(zip(rankings, widths, strict=True))
                if ranking and width < len(ranking.units)
            }
            is_sound = partial(self._is_sound, removed)
            if is_sound(set()):
                return channels.masks(removed.values()), latency.speedup(widths)
            fixed |= culprits(removed, is_sound) or removed.keys()

    def pruned(self, masks: dict[str, np.ndarray]) -> keras.Model:
        """Call it once."""
        if all(mask.all() for mask in masks.values()):
            return copy_model(self.trace.model)
        largest = max(math.prod(n or 0 for n in shape) for shape in self._shapes.values())
        batches = self._batches[: max(_REFIT_ELEMENTS // largest, 1)]
        task = self._bars.add_task("Refitting", total=len(self.trace.graph.nodes))
        refit = refitted(
            self.trace, self.channels, masks, batches, partial(self._bars.advance, task)
        )
        rebuilder = Rebuilder(refit, self.blocks, masks)
        rebuilder.detach()
        return rebuilder.model()

    def _is_sound(self, removed: dict[int, np.ndarray], spared: set[int]) -> bool:
        """Whether the new model trains and matches the trace. A layer may count on a size."""
        masks = self.channels.masks(units for at, units in removed.items() if at not in spared)
        interface, batch = self.trace.interface, self._batches[0]
        if interface.has_batch_axis and not interface.fixed_batch_size:
            batch = [x[:2] for x in batch]
        refit = refitted(self.trace, self.channels, masks, [batch])
        try:
            with warnings.catch_warnings(action="ignore"):
                model = Rebuilder(refit, self.blocks, masks).model()
                actual = infer(model, interface, batch)
                with keras.StatelessScope():
                    model(pack(interface.input_nest, list(map(tf.constant, batch))), training=True)
        except Exception:  # The user's layers may raise anything.
            return False
        outputs = zip(
            refit.graph.outputs, refit.run(list(map(tf.constant, batch))), actual, strict=True
        )
        return all(
            want.shape == got.shape and _is_equal(want.numpy(), got)
            for tensor, want, got in outputs
            if tensor not in self.trace.incomparable
        )

    def _sampled(self, data: Any) -> tuple[list[Batch], list[Batch]]:
        """Samples from all over `data`, which is often sorted: those to fit on, and the others."""
        graph, interface, draw = self.trace.graph, self.trace.interface, random.Random(0).random
        work = 1 + sum(map(self.trace.work, graph.nodes))
        count = int(np.clip(_ENOUGH_WORK / work, _FEWEST_SAMPLES, _MOST_SAMPLES))
        stream = ([x.copy() for x in sample] for sample in self.trace.batches(data, 1))
        samples = heapq.nsmallest(
            count // (interface.fixed_batch_size or 1) or 1, stream, key=lambda _: draw()
        )
        held = len(samples) // _HELD_SHARE
        sides = samples[held:], samples[:held]
        if interface.fixed_batch_size or not interface.has_batch_axis:
            return sides
        return _batched(sides[0], batch_size(graph)), _batched(sides[1], batch_size(graph))

    def _measure_shapes(self) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {}
        inputs = list(map(tf.constant, self._batches[0]))
        try:
            self.trace.run(
                inputs, self.trace.graph.tensors, lambda t, x: shapes.update({t: tuple(x.shape)})
            )
        except Exception as error:  # The user's layers may raise anything.
            raise KQuantError(
                f"The model cannot run on the data: {first_line(error)}. Pass inputs that "
                "`model.predict` accepts."
            ) from error
        return shapes


def _is_equal(want: np.ndarray, got: np.ndarray) -> bool:
    if want.dtype.kind != "f":
        return np.array_equal(want, got)
    return np.allclose(
        want, got, 0, 1e-3 * np.abs(want[np.isfinite(want)]).max(initial=0) + 1e-7, True
    )


def _batched(samples: list[Batch], size: int) -> list[Batch]:
    """Samples of equal shapes, stacked."""

    def shapes(sample: Batch) -> list[Any]:
        return [x.shape for x in sample]

    batches = []
    for _, group in itertools.groupby(sorted(samples, key=shapes), shapes):
        while chunk := list(itertools.islice(group, size)):
            batches.append(list(map(np.concatenate, zip(*chunk, strict=True))))
    return batches
