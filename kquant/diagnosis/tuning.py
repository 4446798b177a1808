"""Searches for the least work left in float that keeps a metric within a budget."""

import glob
import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import keras

from kquant.core import Config, KQuantError, Rule
from kquant.core.errors import check_count
from kquant.diagnosis.comparing import compare
from kquant.importers import as_keras3
from kquant.model.model import QuantizedModel
from kquant.model.wrapping import quantize_model

Metric = Callable[[keras.Model], float]


def autotune(
    model: keras.Model,
    calibration_data: Any,
    metric: Metric,
    max_drop: float,
    *,
    config: Config | None = None,
    higher_is_better: bool = True,
    max_trials: int = 20,
) -> QuantizedModel:
    """The calibrated model with the least work in float, of those tried, that meets the budget.

    `kquant.summary` lists the layers that it left in float.

    Args:
        model: The float model.
        calibration_data: As for `quantize_model`. It is read once for each trial.
        metric: Takes a Keras model, which is not compiled, and returns a number.
        max_drop: How much worse than the float model's the metric may be, in its own units.
        config: The settings to start from.
        higher_is_better: False for a loss or an error rate.
        max_trials: The most models to calibrate and measure.

    Raises:
        KQuantError: If no trial that has an int8 layer meets the budget.
    """
    _check_request(calibration_data, metric, max_drop)
    check_count("max_trials", max_trials)
    model = as_keras3(model)
    plain = quantize_model(model, calibration_data, config=config)
    baseline = _score(metric, model)
    if not math.isfinite(baseline):
        raise KQuantError(
            f"The metric is {baseline} for the float model, so no drop can be measured. "
            "Use one that is finite there, such as accuracy or a squared error."
        )

    def drop(qmodel: QuantizedModel) -> float:
        lost = (baseline - _score(metric, qmodel)) * (1 if higher_is_better else -1)
        return math.inf if math.isnan(lost) else lost

    def build(names: Sequence[str]) -> QuantizedModel:
        start = config or Config()
        rules = [*(Rule(glob.escape(name), mode="float") for name in names), *start.rules]
        return quantize_model(model, calibration_data, config=replace(start, rules=rules))

    allowed = max_drop + 1e-9 * abs(baseline)  # 0.93 - 0.92 is a little more than 0.01.
    if (plain_drop := drop(plain)) <= allowed:
        return plain
    search = _Search(build, drop, allowed, max_trials)
    search.drops[frozenset()] = plain_drop
    noise = dict[str, float]()
    for row in compare(model, plain, calibration_data).ranking:
        noise[row.layer] = noise.get(row.layer, 0.0) + row.noise_share
        search.work[row.layer] += row.work
    search.weighted = {group.contents.nodes[0].name for group in plain.simulation.groups}
    del plain
    search.along(sorted(noise, key=lambda name: -noise[name]))
    # Several cheap layers may do as much good as one costly one.
    search.along(sorted(noise, key=lambda name: -noise[name] / search.work[name]))
    if search.best is None:
        names, least = min(search.drops.items(), key=lambda trial: trial[1])
        raise KQuantError(
            f"No model with an int8 layer stayed within {max_drop:g} of the float model's "
            f"{baseline:g} in {len(search.drops)} trials. The closest lost {least:g}, with "
            f"{len(names)} layers in float. Allow a larger drop or more trials, or fine-tune "
            "with `qmodel.fit`."
        )
    return search.best


class _Search:
    """Tries sets of float layers, and holds on to only the best model.

    Attributes:
        drops: What each set that was tried lost.
        work: Of each candidate layer, by name.
        weighted: The candidates that have int8 weights. One at least must stay int8.
    """

    def __init__(
        self,
        build: Callable[[Sequence[str]], QuantizedModel],
        drop: Callable[[QuantizedModel], float],
        allowed: float,
        max_trials: int,
    ) -> None:
        self._build, self._drop, self._allowed, self._max_trials = build, drop, allowed, max_trials
        self.drops: dict[frozenset[str], float] = {}
        self.work = Counter[str]()
        self.weighted: set[str] = set()
        self.best: QuantizedModel | None = None
        self._least_work = math.inf

    def along(self, order: list[str]) -> None:
        """Find the shortest start of `order` that meets the budget, then shed what it can spare."""
        starts = [order[:count] for count in range(1, len(order))]
        starts = [names for names in starts if self.weighted.difference(names)]
        starts = [names for names in starts if self._work_of(names) < self._least_work]
        if not starts or (self.best is not None and not self._meets(starts[-1])):
            return
        low = high = 0
        while not self._meets(starts[high]):  # Few layers are fragile, so doubling beats halving.
            if high == len(starts) - 1:
                return
            low, high = high + 1, min(2 * high + 1, len(starts) - 1)
        chosen = starts[bisect_left(starts, True, low, high, key=self._meets)]
        for name in sorted(chosen, key=lambda name: -self.work[name]):
            if self._meets(rest := [other for other in chosen if other != name]):
                chosen = rest

    def _work_of(self, names: Sequence[str]) -> int:
        return sum(self.work[name] for name in names)

    def _meets(self, names: Sequence[str]) -> bool:
        key = frozenset(names)
        if key not in self.drops:
            if len(self.drops) >= self._max_trials:
                return False
            qmodel = self._build(names)
            # A rule can take more than its layer, as when the rest are too small for int8.
            self.drops[key] = self._drop(qmodel) if qmodel.simulation.groups else math.inf
            if self.drops[key] <= self._allowed and self._work_of(names) < self._least_work:
                self.best, self._least_work = qmodel, self._work_of(names)
        return self.drops[key] <= self._allowed


def _score(metric: Metric, model: keras.Model) -> float:
    value = metric(model)
    try:
        return float(value)
    except (TypeError, ValueError) as error:
        raise KQuantError(
            f"`metric` must return one number; received {type(value).__name__}. "
            "From `model.evaluate`, pick one entry."
        ) from error


def _check_request(calibration_data: Any, metric: Any, max_drop: Any) -> None:
    if calibration_data is None or isinstance(calibration_data, Iterator):
        raise KQuantError(
            "autotune reads `calibration_data` once for each trial; received "
            f"{type(calibration_data).__name__}. Pass an array, a list or a dataset."
        )
    if not callable(metric):
        raise KQuantError(
            f"`metric` must be a function that takes a model and returns a number; received "
            f"{metric!r}."
        )
    if not isinstance(max_drop, Real) or not 0 <= float(max_drop) < math.inf:
        raise KQuantError(f"`max_drop` must be a number that is 0 or more; received {max_drop!r}.")
