"""A recipe is one way to set every quantizer from the statistics."""

import math
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from kquant.calibration.clipping import shrink_factor
from kquant.calibration.moments import Moments
from kquant.calibration.profiles import channel_profiles
from kquant.calibration.rounding import compensated_codes
from kquant.calibration.statistics import Statistics
from kquant.calibration.weight_steps import best_log_gains
from kquant.layers.group import QuantizedGroup
from kquant.layers.ranges import bounded
from kquant.layers.simulation import Simulation
from kquant.numerics import largest_weight


@dataclass(frozen=True)
class Recipe:
    """The defaults are plain min/max. For `slack`, see `kquant.calibration.profiles`."""

    calibrator: str = "minmax"
    slack: float = math.inf
    compensated_rounding: bool = False
    bias_correction: bool = False

    def apply(self, simulation: Simulation, statistics: Statistics) -> None:
        self._set_ranges(simulation, statistics)
        for group in simulation.groups:
            self._set_weights(group, statistics.moments.get(group))

    def _set_ranges(self, simulation: Simulation, statistics: Statistics) -> None:
        quantizers = {t: q for t, q in simulation.quantizers.items() if t in statistics.ranges}
        for tensor, quantizer in quantizers.items():
            quantizer.reset(statistics.ranges[tensor])
        weights = statistics.sensitivities
        for tensor, widths in channel_profiles(
            simulation.graph, quantizers, weights, self.slack
        ).items():
            root = quantizers[tensor]
            headroom = np.min(widths / root.shares().numpy())
            for member in root.family.members:
                member.reset(member.ranges * headroom)
                member.refit(tf.constant(widths / widths.max(), tf.float32))
        if self.calibrator == "minmax":
            return
        for tensor, histogram in statistics.histograms.items():
            quantizer = quantizers[tensor]
            extremes = bounded(quantizer.site, statistics.ranges[tensor]).numpy()
            factor = shrink_factor(
                self.calibrator, histogram, extremes, quantizer.grid(), weights.get(tensor)
            )
            quantizer.reset(quantizer.ranges * factor)
            quantizer.refit()

    def _set_weights(self, group: QuantizedGroup, moments: Moments | None) -> None:
        group.weight_quantizer.reset()
        group.correction.assign(np.zeros(group.correction.shape))
        if moments and self.compensated_rounding:
            if group.weight_quantizer.limit < largest_weight(8):
                _refine_steps(group, moments)
            if group.weight_quantizer.nudges is not None:
                _compensate(group, moments, cancels_mean=not self.bias_correction)
        if moments and self.bias_correction:
            error = group.linear.kernel() - group.kernel()
            group.correction.assign(moments.mean_response(error.numpy()))


def _steps(group: QuantizedGroup) -> np.ndarray:
    """What one integer step of each weight is worth in the float kernel."""
    _, step = group.weight_quantizer.codes(group.linear.kernel(), group.fold())
    steps = tf.math.divide_no_nan(step, group.fold())
    return tf.where(steps == 0, 1.0, steps).numpy()


def _refine_steps(group: QuantizedGroup, moments: Moments) -> None:
    weights, steps = group.weight_quantizer, _steps(group)
    columns = (-1, weights.log_gain.shape[0])
    scaled, importance = group.linear.kernel().numpy() / steps, moments.variance() * steps**2
    gains = best_log_gains(scaled.reshape(columns), importance.reshape(columns), weights.limit)
    weights.log_gain.assign(gains)


def _compensate(group: QuantizedGroup, moments: Moments, cancels_mean: bool) -> None:
    weights, steps = group.weight_quantizer, _steps(group)
    covariance = moments.covariance()
    if cancels_mean:
        covariance += moments.mean().transpose(0, 2, 1) * moments.mean()
    blocks = moments.to_blocks(group.linear.kernel().numpy()), moments.to_blocks(steps, fill=1.0)
    codes = moments.from_blocks(compensated_codes(*blocks, covariance, weights.limit))
    weights.set_codes(codes, group.linear.kernel(), group.fold())
