"""The schedule of quantization-aware training, as Keras callbacks."""

import math
import numbers
import os
import warnings
from pathlib import Path
from typing import Any

import keras

from kquant.calibration import calibrate
from kquant.errors import KQuantError
from kquant.formats import format_of
from kquant.layers.fake_quantize import MEASURED
from kquant.layers.simulation import Simulation
from kquant.model import require_quantized
from kquant.reports import ExportReport

__all__ = ["Calibration", "FreezeBatchNorm", "FreezeRanges", "Int8Export"]


class _Callback(keras.callbacks.Callback):
    def set_model(self, model: keras.Model) -> None:
        super().set_model(require_quantized(model, type(self).__name__))

    @property
    def simulation(self) -> Simulation:
        return self.model.simulation


class Calibration(_Callback):
    """Calibrates before the first step. A model that has ranges from data keeps them.

    Args:
        data, steps: As for `kquant.calibrate`.
    """

    def __init__(self, data: Any, steps: int | None = None) -> None:
        super().__init__()
        self.data, self.steps = data, steps

    def on_train_begin(self, logs: Any = None) -> None:
        if any(q.evidence.numpy() != MEASURED for q in self.simulation.quantizers.values()):
            calibrate(self.model, self.data, steps=self.steps)


class _Freeze(_Callback):
    def __init__(self, epoch: int = 0) -> None:
        super().__init__()
        if not isinstance(epoch, numbers.Integral) or epoch < 0:
            raise KQuantError(
                f"`epoch` counts from 0 and must be a whole number; received {epoch!r}."
            )
        self.epoch: int = int(epoch)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if epoch >= self.epoch:
            self.freeze()

    def freeze(self) -> None:
        raise NotImplementedError


class FreezeBatchNorm(_Freeze):
    """From `epoch` on (counting from 0), batch norm uses its moving statistics and keeps them.

    Training then sees the folded layers that will be exported. Gamma and beta go on learning.
    """

    def freeze(self) -> None:
        self.model.freeze_batch_norm()


class FreezeRanges(_Freeze):
    """From `epoch` on (counting from 0), activation ranges stay as they are."""

    def freeze(self) -> None:
        self.model.freeze_ranges()


class Int8Export(_Callback):
    """Exports the best epoch, each time that there is a new one. Only the chief worker writes.

    Args:
        path, format: As for `kquant.export`.
        monitor: A key of the epoch's logs. By default "val_loss", or "loss" with no validation.
        mode: "min", "max", or "auto", which goes by the metric.

    Attributes:
        best: The best value so far.
        report: The report of the export that is at `path`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        monitor: str | None = None,
        mode: str = "auto",
        format: str | None = None,
    ) -> None:
        super().__init__()
        if mode not in ("auto", "min", "max"):
            raise KQuantError(f"`mode` must be 'auto', 'min' or 'max'; received {mode!r}.")
        format_of(Path(path), format)  # Refuse a bad format now, not after an epoch.
        self.path, self.monitor, self.mode, self.format = path, monitor, mode, format
        self.best: float | None = None
        self.report: ExportReport | None = None

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        logs = logs or {}
        validates = any(key.startswith("val_") for key in logs)
        if self.monitor is None:
            self.monitor = "val_loss" if validates else "loss"
        if self.monitor not in logs:
            if self.monitor.startswith("val_") and not validates:  # See `validation_freq`.
                return
            raise KQuantError(f"Int8Export monitors {self.monitor!r}; choose one of {list(logs)}.")
        value, sign = float(logs[self.monitor]), 1 if self._maximizes(self.monitor) else -1
        if math.isfinite(value) and (self.best is None or sign * value > sign * self.best):
            self.report = self.model.export(self.path, self.format)
            self.best = value

    def on_train_end(self, logs: Any = None) -> None:
        if self.best is None:
            warnings.warn(
                f"Int8Export wrote nothing: no epoch had a finite {self.monitor!r}. "
                "Call `qmodel.export` to export the model as it is now.",
                stacklevel=2,
            )

    def _maximizes(self, key: str) -> bool:
        if self.mode != "auto":
            return self.mode == "max"
        return any(word in key.lower() for word in _HIGHER_IS_BETTER) and "loss" not in key


_HIGHER_IS_BETTER = ("acc", "auc", "precision", "recall", "iou", "io_u", "score", "similarity")
