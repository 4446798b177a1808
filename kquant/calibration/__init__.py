"""Post-training quantization: ranges, rounding and corrections from sample data."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from kquant.calibration.search import choose_and_apply
from kquant.calibration.statistics import Statistics, batch_size
from kquant.data import Batch, batches
from kquant.layers.fake_quantize import ASSUMED
from kquant.layers.simulation import Simulation
from kquant.model import QuantizedModel, require_quantized
from kquant.terminal import progress

_HOLD_EVERY, _MOST_HELD = 4, 4
"""Every fourth batch, up to four, is held back for judging recipes on data they never saw."""


def calibrate(qmodel: QuantizedModel, data: Any, *, steps: int | None = None) -> None:
    """Set the model's ranges from data, replacing any that it has.

    The data is read once and is not kept. If calibration fails or is interrupted, the model
    stays as it was.

    Args:
        qmodel: The result of `quantize_model`.
        data: Whatever `model.fit` or `model.predict` takes. Labels are ignored.
        steps: Read only this many batches of a dataset or generator.
    """
    simulation = require_quantized(qmodel, "calibrate").simulation
    with _undone_on_failure(simulation), progress() as bars:
        statistics = Statistics(simulation)
        held: list[Batch] = []
        first: list[Batch] = []
        stream = batches(data, qmodel.interface, batch_size(simulation.graph), steps)
        for count, batch in enumerate(bars.track(stream, description="Reading samples"), 1):
            if count % _HOLD_EVERY == 0 and len(held) < _MOST_HELD:
                held.append(batch)
                continue
            statistics.observe(batch)
            if count < _HOLD_EVERY:
                first.append(batch)
        choose_and_apply(simulation, statistics, held, first, bars)


def assume_range(simulation: Simulation, low: float, high: float) -> None:
    """Give every activation one range, and mark it as not measured."""
    quantizers = [q for q in simulation.quantizers.values() if not q.site.pixels]
    for quantizer in quantizers:
        assumed = np.repeat(np.array([[low], [high]], np.float32), quantizer.channels, axis=1)
        quantizer.reset(assumed)
    for quantizer in quantizers:
        quantizer.refit(evidence=ASSUMED)


@contextmanager
def _undone_on_failure(simulation: Simulation) -> Iterator[None]:
    before = [(variable, variable.numpy()) for variable in simulation.variables]
    try:
        yield
    except BaseException:
        for variable, value in before:
            variable.assign(value)
        raise
