"""Freeze, optimize, write, check."""

import math
import os
import warnings
from pathlib import Path
from typing import Any

import tensorflow as tf

from kquant.converters.freeze import freeze
from kquant.converters.ir import resource_users
from kquant.converters.passes import optimize
from kquant.errors import KQuantError, first_line
from kquant.formats import SAVED_MODEL, format_of
from kquant.layers.fake_quantize import MEASURED, UNSET
from kquant.loading import load
from kquant.model import QuantizedModel, require_quantized
from kquant.reports import ExportReport, summary
from kquant.staging import staged
from kquant.verification import verify
from kquant.workers import destination

SIZE_LIMIT = 2**31 - 2**26
"""Bytes of weights. Protobuf and FlatBuffers stop at 2 GB, and the graph needs room too."""


def export(
    model: QuantizedModel,
    path: str | os.PathLike[str],
    format: str | None = None,
    **options: Any,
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
    simulation = require_quantized(model, "export").simulation
    path = Path(path)
    chosen = format_of(path, format)
    _check_request(path, set(options) - set(chosen.options))
    write = chosen.function("write")
    evidence = simulation.evidence
    if evidence == UNSET:
        raise KQuantError(
            "The model has never seen data, so it has no ranges. Call "
            "`kquant.calibrate(qmodel, samples)` or `qmodel.fit(...)` before exporting."
        )
    float_size = _checked_float_size(model)
    graph = optimize(freeze(simulation, waive=chosen.target == "onednn"))
    if chosen is not SAVED_MODEL and (users := resource_users(graph)):
        raise KQuantError(
            f"Layer {users[0].name!r} has a lookup table or keeps a state between calls, which "
            "only a SavedModel can hold. Export to a folder, or move the lookup or the state out "
            "of the model."
        )
    with destination(model, path) as final, staged(final, chosen is SAVED_MODEL) as draft:
        try:
            write(graph, model.interface, draft, **options)
        except (tf.errors.ResourceExhaustedError, tf.errors.PermissionDeniedError) as error:
            raise OSError(first_line(error)) from error
        agreement = verify(simulation, load(draft), chosen.target)
        size = sum(file.stat().st_size for file in (draft, *draft.rglob("*")) if file.is_file())
    layers, sqnr = summary(model), model.calibration_sqnr
    report = ExportReport(
        path=str(path),
        format=chosen.name,
        fusions=layers.fusions,
        float_layers=layers.float_layers,
        int8_share=layers.int8_share,
        size=size,
        float_size=float_size,
        agreement_sqnr=agreement,
        calibration_sqnr=None if math.isnan(sqnr) else sqnr,
        calibrated=bool(evidence == MEASURED),
    )
    for warning in report.warnings:
        warnings.warn(warning, stacklevel=2)
    return report


def _check_request(path: Path, unknown_options: set[str]) -> None:
    if unknown_options:
        raise KQuantError(f"This format has no option {min(unknown_options)!r}. Remove it.")
    if path.suffix.lower() in (".keras", ".h5", ".hdf5"):
        raise KQuantError(
            f"{path.suffix} is not an int8 format. Use `qmodel.save` to keep the model for "
            "training, or export to a folder, `.pb`, `.onnx` or `.tflite`."
        )


def _checked_float_size(model: QuantizedModel) -> int:
    float_size = sum(math.prod(v.shape) * tf.as_dtype(v.dtype).size for v in model.source.weights)
    quantized = sum(math.prod(group.linear.op.kernel_shape) for group in model.simulation.groups)
    if (size := max(float_size - 3 * quantized, quantized)) > SIZE_LIMIT:
        raise KQuantError(
            f"The export would hold {size / 2**30:.1f} GB of weights, and its file format stops "
            "at 2 GB. Split the model, and export the parts."
        )
    return float_size
