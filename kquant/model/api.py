"""The functions that take a quantize-aware model, and hand its simulation to a stage."""

import os
from typing import Any

from kquant import calibration
from kquant.exporting.report import ExportReport
from kquant.exporting.summary import Summary, summarize
from kquant.model.model import QuantizedModel, require_quantized


def calibrate(qmodel: QuantizedModel, data: Any, *, steps: int | None = None) -> None:
    """Set the model's ranges from data, replacing any that it has.

    The data is read once and is not kept. If calibration fails or is interrupted, the model
    stays as it was.

    Args:
        qmodel: The result of `quantize_model`.
        data: Whatever `model.fit` or `model.predict` takes. Labels are ignored.
        steps: Read only this many batches of a dataset or generator.
    """
    calibration.calibrate(require_quantized(qmodel, "calibrate").simulation, data, steps)


def export(
    model: QuantizedModel, path: str | os.PathLike[str], format: str | None = None, **options: Any
) -> ExportReport:
    """Write the int8 model, check the file against the simulation, and report on it.

    An earlier export at `path` stays whole until the new one has passed its check. Under
    `MultiWorkerMirroredStrategy`, only the chief writes to `path`.

    Args:
        model: A quantize-aware model that has been calibrated or trained.
        path: A folder for a SavedModel, or a file that ends in `.pb`, `.onnx` or `.tflite`.
        format: "tf_saved_model", "graph_def", "onnx" or "litert". The path's suffix by default.
        options: `integer_io=True` gives a LiteRT file int8 inputs and outputs.
    """
    return require_quantized(model, "export").export(path, format, **options)


def summary(qmodel: QuantizedModel) -> Summary:
    """For each layer: its fused group, whether it runs in int8 or float, and why."""
    return summarize(require_quantized(qmodel, "summary").simulation)
