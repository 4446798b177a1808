"""The schedule of quantization-aware training: calibrate first, and freeze later."""

import numbers
from typing import Any

import keras

from kquant.core import KQuantError
from kquant.layers.quantizers.activations import MEASURED
from kquant.model.api import calibrate
from kquant.model.model import require_quantized


class QuantizedCallback(keras.callbacks.Callback):
    def set_model(self, model: keras.Model) -> None:
        super().set_model(require_quantized(model, type(self).__name__))


class Calibration(QuantizedCallback):
    """Calibrates before the first step. A model that has ranges from data keeps them.

    Args:
        data, steps: As for `kquant.calibrate`.
    """

    def __init__(self, data: Any, steps: int | None = None) -> None:
        super().__init__()
        self.data, self.steps = data, steps

    def on_train_begin(self, logs: Any = None) -> None:
        if self.model.simulation.calibration_state != MEASURED:
            calibrate(self.model, self.data, steps=self.steps)


class _Freeze(QuantizedCallback):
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
