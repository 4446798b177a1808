"""A recipe is one way to set every quantizer from the statistics."""

import math
from dataclasses import dataclass

import numpy as np

from kquant.calibration.clipping import shrink_factor
from kquant.calibration.moments import Moments
from kquant.calibration.profiles import channel_profiles
from kquant.calibration.rounding import compensated_codes
from kquant.calibration.statistics import Statistics
from kquant.layers.group import QuantizedGroup
from kquant.layers.simulation import Simulation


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
        quantizers = {tensor: simulation.quantizers[tensor] for tensor in statistics.ranges}
        for tensor, quantizer in quantizers.items():
            r = statistics.ranges[tensor]
            if self.calibrator.startswith('pc') and tensor in statistics.histograms:
                quantizer.reset(r)
                r = per_channel(statistics.histograms[tensor], quantizer.ranges.numpy(), float(self.calibrator[2:]))
            quantizer.reset(r)
        profiles = channel_profiles(quantizers, statistics.sensitivities, self.slack)
        for tensor, quantizer in quantizers.items():
            quantizer.refit(profiles.get(tensor))
        if self.calibrator == "minmax" or self.calibrator.startswith('pc'):
            return
        for tensor, histogram in statistics.histograms.items():
            quantizer = quantizers[tensor]
            full = quantizer.ranges.numpy()
            weights = statistics.sensitivities.get(tensor)
            factor = shrink_factor(self.calibrator, histogram, full, quantizer.grid(), weights)
            quantizer.ranges.assign(full * factor)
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

def per_channel(h, r, k):
    ext=np.stack([r[1],-r[0]],1); v=np.minimum(h.magnitudes,ext[...,None]); c=h.counts.copy(); c[...,0]=0
    n=c.sum((1,2)); F=2.0**-np.arange(0,3,1/4); w=ext.sum(1)
    e=np.stack([k*((c*np.maximum(v-f*ext[...,None],0)**2).sum(-1)+.25*((1-f)*ext)**2)+(n[:,None]*((w[:,None]-(1-f)*ext)/255)**2/12) for f in np.float32(F)])
    f=F[e.argmin(0)]
    return np.float32(np.stack([r[0]*f[:,1],r[1]*f[:,0]]))
