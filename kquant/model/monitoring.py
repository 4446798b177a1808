"""Adds the quantizers to a TensorBoard log."""

import os
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kquant.backend.distribute import is_chief


class RangeLogger(keras.callbacks.Callback):
    """Writes each quantizer's range and clipping rate after each epoch, as the run "quantizers"."""

    def __init__(self, log_dir: str) -> None:
        super().__init__()
        self.folder = os.path.join(log_dir, "quantizers")

    def on_train_begin(self, logs: Any = None) -> None:
        self._writer = tf.summary.create_file_writer(self.folder) if is_chief(self.model) else None

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._writer is None:
            return
        with self._writer.as_default(epoch):
            for quantizer in self.model.simulation.quantizers.values():
                low, high = quantizer.limits()
                tf.summary.scalar(f"range_low/{quantizer.name}", np.min(low))
                tf.summary.scalar(f"range_high/{quantizer.name}", np.max(high))
                tf.summary.scalar(f"clipping_rate/{quantizer.name}", quantizer.clipped.numpy())
        self._writer.flush()

    def on_train_end(self, logs: Any = None) -> None:
        if self._writer is not None:
            self._writer.close()


def with_range_logging(callbacks: Any) -> Any:
    """The `callbacks` of `fit`, and a RangeLogger for each TensorBoard among them."""
    if isinstance(callbacks, keras.callbacks.CallbackList):  # Already bound, so taken as it is.
        return callbacks
    given = keras.tree.flatten(callbacks or [])
    boards = (board for board in given if isinstance(board, keras.callbacks.TensorBoard))
    return [*given, *(RangeLogger(board.log_dir) for board in boards)]
