"""A recipe is one way to set every quantizer from the statistics."""

from dataclasses import dataclass

import numpy as np

from kquant.calibration.clipping import shrink_factor
from kquant.calibration.moments import Moments
from kquant.calibration.rounding import compensated_codes
from kquant.calibration.statistics import Statistics
from kquant.layers.group import QuantizedGroup
from kquant.layers.simulation import Simulation


@dataclass(frozen=True)
class Recipe:
    """The defaults are plain min/max. For `spread`, see `kquant.layers.ranges.profile`."""

    calibrator: str = "minmax"
    spread: float = 0.0
    compensated_rounding: bool = False
    bias_correction: bool = False

    def apply(self, simulation: Simulation, statistics: Statistics) -> None:
        self._set_ranges(simulation, statistics)
        for group in simulation.groups:
            self._set_weights(group, statistics.moments.get(group))

    def _set_ranges(self, simulation: Simulation, statistics: Statistics) -> None:
        quantizers = {tensor: simulation.quantizers[tensor] for tensor in statistics.ranges}
        for tensor, quantizer in quantizers.items():
            quantizer.reset(statistics.ranges[tensor], self.spread)
        for quantizer in quantizers.values():
            quantizer.refit()
        if self.calibrator == "minmax":
            return
        for tensor, histogram in statistics.histograms.items():
            quantizer = quantizers[tensor]
            full = quantizer.ranges.numpy()
            quantizer.ranges.assign(
                full * shrink_factor(self.calibrator, histogram, full, quantizer.grid())
            )
        for quantizer in quantizers.values():
            quantizer.refit()

    def _set_weights(self, group: QuantizedGroup, moments: Moments | None) -> None:
        weights = group.weight_quantizer
        weights.reset()
        group.correction.assign(np.zeros(group.correction.shape))
        if moments is None or not (self.compensated_rounding or self.bias_correction):
            return
        kernel, fold = group.linear.kernel(), group.fold()
        if self.compensated_rounding and weights.nudges is not None:
            nearest, step = (value.numpy() for value in weights.codes(kernel, fold))
            covariance = moments.covariance()
            if not self.bias_correction:  # Then the rounding has to cancel the mean error too.
                covariance += moments.mean().transpose(0, 2, 1) * moments.mean()
            with np.errstate(divide="ignore", over="ignore"):
                steps = np.clip(step / fold.numpy(), -1e15, 1e15)
            blocks = moments.to_blocks(kernel.numpy()), moments.to_blocks(steps, fill=1.0)
            codes = moments.from_blocks(compensated_codes(*blocks, covariance, weights.limit))
            weights.nudges.assign(np.clip(codes - nearest, -127, 127).astype(np.int8))
        if self.bias_correction:
            group.correction.assign(moments.mean_response((kernel - group.kernel()).numpy()))
