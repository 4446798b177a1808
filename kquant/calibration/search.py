"""Chooses a recipe by measured error, since no one recipe is best for every model."""

import math
from collections.abc import Sequence
from dataclasses import replace

from rich.progress import Progress

from kquant.backend.data import Batch
from kquant.calibration.mending import mend
from kquant.calibration.noise import NoiseMeter
from kquant.calibration.recipe import Recipe
from kquant.calibration.sensitivity import sensitivities
from kquant.calibration.statistics import Statistics
from kquant.core import Config
from kquant.layers.simulation import Simulation

_SLACKS = (2.0, 0.7, math.inf)

_CLEAR_WIN = 0.3
"""In dB. On a few samples a smaller lead is chance, so the earlier, safer candidate stays."""


def choose_and_apply(
    simulation: Simulation,
    statistics: Statistics,
    held: Sequence[Batch],
    seen: Sequence[Batch],
    bars: Progress,
) -> None:
    """Calibrate by the best recipe, mend what that leaves collapsed, and record its SQNR.

    Args:
        statistics: Of all the data but `held`.
        held: Batches to judge by. Ranges that clip look harmless on the data they came from.
        seen: A few of the other batches.
    """
    config = simulation.config
    candidates = _range_candidates(config)
    plain = Recipe("minmax" if config.calibrator == "auto" else config.calibrator)
    has_choice = candidates != [plain] or config.compensated_rounding
    meter = NoiseMeter(simulation, (held or seen) if has_choice else seen[:1])
    if config.channel_scales or config.calibrator in ("auto", "mse"):
        statistics.sensitivities = sensitivities(simulation, seen[:2])

    def best(recipes: Sequence[Recipe], margin: float, task: str) -> tuple[Recipe, float, float]:
        winner = (recipes[0], -math.inf, -math.inf)
        for recipe in bars.track(recipes, description=task):
            recipe.apply(simulation, statistics)
            if (scores := meter.measure())[0] > winner[1] + margin:
                winner = (recipe, *scores)
        return winner

    chosen = candidates[0]
    if held and len(candidates) > 1:
        chosen = best(candidates, _CLEAR_WIN, "Choosing ranges")[0]
    for batch in held:
        statistics.observe(batch)
    full = replace(chosen, compensated_rounding=config.compensated_rounding)
    winner, sqnr, worst = best(list(dict.fromkeys((plain, full))), 0.0, "Rounding weights")
    if winner != full:  # The last one tried is still in place.
        winner.apply(simulation, statistics)
    if mend(simulation, worst, lambda: meter.measure()[1]):
        sqnr = meter.measure()[0]
    simulation.record.sqnr.assign(sqnr)


def _range_candidates(config: Config) -> list[Recipe]:
    """Compensated rounding is slow and helps each of them alike, so it comes afterwards."""
    calibrator = "mse" if config.calibrator == "auto" else config.calibrator
    slacks = _SLACKS if config.channel_scales else (math.inf,)
    recipes = [
        Recipe(calibrator, slack, bias_correction=config.bias_correction) for slack in slacks
    ]
    if config.calibrator == "auto":
        recipes.append(replace(recipes[0], calibrator="minmax", slack=min(slacks)))
    return recipes
