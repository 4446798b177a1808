"""Freeze, optimize, write, check."""

import math
import warnings
from pathlib import Path
from typing import Any

import tensorflow as tf

from kquant.converters.freeze import freeze
from kquant.converters.ir import resource_users
from kquant.converters.passes import optimize
from kquant.core import KQuantError, first_line
from kquant.exporting.report import ExportReport
from kquant.exporting.staging import staged
from kquant.exporting.summary import summarize
from kquant.exporting.verification import verify
from kquant.layers.quantizers.activations import MEASURED, UNSET
from kquant.layers.simulation import Simulation
from kquant.runtime.formats import KERAS_SUFFIXES, SAVED_MODEL, format_of
from kquant.runtime.loading import load

SIZE_LIMIT = 2**31 - 2**26
"""Bytes of weights. Protobuf and FlatBuffers stop at 2 GB, and the graph needs room too."""


def export(
    simulation: Simulation, path: Path, final: Path, format: str | None = None, **options: Any
) -> ExportReport:
    """See `kquant.export`. The file goes to `final`, which is `path` on the chief worker."""
    chosen = format_of(path, format)
    _check_request(path, set(options) - set(chosen.options))
    write = chosen.writer()
    calibration_state = simulation.calibration_state
    if calibration_state == UNSET:
        raise KQuantError(
            "The model has never seen data, so it has no ranges. Call "
            "`kquant.calibrate(qmodel, samples)` or `qmodel.fit(...)` before exporting."
        )
    float_size = _checked_float_size(simulation)
    graph = optimize(freeze(simulation, skip_small=chosen.target == "onednn"))
    if chosen is not SAVED_MODEL and (users := resource_users(graph)):
        raise KQuantError(
            f"Layer {users[0].name!r} has a lookup table or keeps a state between calls, which "
            "only a SavedModel can hold. Export to a folder, or move the lookup or the state out "
            "of the model."
        )
    with staged(final, chosen is SAVED_MODEL) as draft:
        try:
            write(graph, simulation.interface, draft, **options)
        except (tf.errors.ResourceExhaustedError, tf.errors.PermissionDeniedError) as error:
            raise OSError(first_line(error)) from error
        agreement = verify(simulation, load(draft), chosen.target)
        size = sum(file.stat().st_size for file in (draft, *draft.rglob("*")) if file.is_file())
    layers, sqnr = summarize(simulation), float(simulation.record.sqnr.numpy())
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
        calibrated=bool(calibration_state == MEASURED),
        has_whole_blocks=any(getattr(node.op, "kind", None) == "block" for node in graph.nodes),
    )
    for warning in report.warnings:
        warnings.warn(warning, stacklevel=3)
    return report


def _check_request(path: Path, unknown_options: set[str]) -> None:
    if unknown_options:
        raise KQuantError(f"This format has no option {min(unknown_options)!r}. Remove it.")
    if path.suffix.lower() in KERAS_SUFFIXES:
        raise KQuantError(
            f"{path.suffix} is not an int8 format. Use `qmodel.save` to keep the model for "
            "training, or export to a folder, `.pb`, `.onnx` or `.tflite`."
        )


def _checked_float_size(simulation: Simulation) -> int:
    weights = simulation.trace.model.weights
    float_size = sum(math.prod(v.shape) * tf.as_dtype(v.dtype).size for v in weights)
    quantized = sum(math.prod(group.linear.op.kernel_shape) for group in simulation.groups)
    if (size := max(float_size - 3 * quantized, quantized)) > SIZE_LIMIT:
        raise KQuantError(
            f"The export would hold {size / 2**30:.1f} GB of weights, and its file format stops "
            "at 2 GB. Split the model, and export the parts."
        )
    return float_size
