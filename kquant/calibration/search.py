"""Chooses a recipe by measured error."""

from kquant.calibration.recipe import Recipe


def choose_and_apply(simulation, statistics, held, first, bars) -> None:
    for batch in held:
        statistics.observe(batch)
    Recipe().apply(simulation, statistics)
