"""Exports the best epoch of a training run."""

import math
import os
import re
import warnings
from pathlib import Path
from typing import Any

from kquant.callbacks.best_export import Best, forget_best, has_export, read_best, write_best
from kquant.callbacks.schedule import QuantizedCallback
from kquant.core import KQuantError
from kquant.exporting.report import ExportReport
from kquant.exporting.staging import check_local
from kquant.runtime.formats import format_of


class Int8Export(QuantizedCallback):
    """Exports the best epoch, each time that there is a new one. Only the chief worker writes.

    The export's score is noted in `<path>.best.json`. A run that starts at a later epoch than
    the one that wrote it is a resumed run, and has to beat that score; any other starts afresh.

    Args:
        path, format: As for `kquant.export`.
        monitor: A key of the epoch's logs. By default "val_loss", or "loss" with no validation.
        mode: "min", "max", or "auto", which goes by the metric's name.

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
        format_of(Path(path), format)  # Refuse a bad format or path now, not after an epoch.
        check_local(Path(path))
        self.path, self.monitor, self.mode = path, monitor, mode
        self.best: float | None = None
        self.report: ExportReport | None = None
        self._picks_monitor = monitor is None
        self._first_epoch: int | None = None
        self._has_scored = False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        # Not in `on_train_begin`: only an epoch's number shows that a run was resumed.
        if self._first_epoch is not None:
            return
        self._first_epoch, earlier = int(epoch), read_best(Path(self.path))
        if epoch <= (earlier.first_epoch if earlier else 0):
            return
        monitors = ("loss", "val_loss") if self._picks_monitor else (self.monitor,)
        if earlier and earlier.monitor in monitors:
            self._take(earlier)
        elif has_export(Path(self.path)):
            warnings.warn(
                f"Int8Export has no note of the {monitors[-1]!r} of the export at "
                f"{str(self.path)!r}, so this run will replace it. Move it to keep it.",
                stacklevel=2,
            )

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.on_epoch_begin(epoch)  # A custom loop may leave that call out.
        assert self._first_epoch is not None
        if self.report is None:  # An earlier run's score must not pass for this one's.
            forget_best(self.model, Path(self.path))
        logs = logs or {}
        validates = any(key.startswith("val_") for key in logs)
        if self._picks_monitor and validates and self.monitor == "loss":
            self.monitor = self.best = None  # With `validation_freq`, validation starts late.
        if self.monitor is None:
            self.monitor = "val_loss" if validates else "loss"
        if self.monitor not in logs:
            if self.monitor.startswith("val_") and not validates:
                return
            raise KQuantError(f"Int8Export monitors {self.monitor!r}; choose one of {list(logs)}.")
        value, sign = float(logs[self.monitor]), 1 if self._maximizes(self.monitor) else -1
        if not math.isfinite(value):
            return
        self._has_scored = True
        if self.best is None or sign * value > sign * self.best:
            path = Path(self.path)
            self._take(write_best(self.model, path, self.monitor, value, self._first_epoch))

    def on_train_end(self, logs: Any = None) -> None:
        if not self._has_scored:
            warnings.warn(
                f"Int8Export wrote nothing: no epoch had a finite {self.monitor or 'loss'!r}. "
                "Call `qmodel.export` to export the model as it is now.",
                stacklevel=2,
            )

    def _take(self, best: Best) -> None:
        self.monitor, self.best, self.report = best.monitor, best.value, best.report
        self._first_epoch = best.first_epoch

    def _maximizes(self, key: str) -> bool:
        if self.mode != "auto":
            return self.mode == "max"
        # The last word decides, since an output's name comes first, as in "score_mae".
        words = re.findall("|".join((*_HIGHER_IS_BETTER, *_LOWER_IS_BETTER)), key.lower())
        if not words:
            warnings.warn(
                f"Int8Export takes a lower {key!r} to be better. Set `mode` to 'min' or 'max'.",
                stacklevel=2,
            )
        return bool(words) and words[-1] in _HIGHER_IS_BETTER


_HIGHER_IS_BETTER = (
    *("acc", "auc", "precision", "recall", "sensitivity", "specificity", "true_pos", "true_neg"),
    *("iou", "io_u", "dice", "f1", "score", "similarity", "correlation", "psnr", "ssim"),
)
_LOWER_IS_BETTER = (
    *("loss", "error", "mse", "mae", "mape", "msle", "cosh", "entropy", "divergence"),
    *("hinge", "poisson", "perplexity", "false_pos", "false_neg"),
)
