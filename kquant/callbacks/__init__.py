"""Keras callbacks for quantization-aware training."""

from kquant.callbacks.int8_export import Int8Export
from kquant.callbacks.schedule import Calibration, FreezeBatchNorm, FreezeRanges

__all__ = ["Calibration", "FreezeBatchNorm", "FreezeRanges", "Int8Export"]
