"""Runs an ONNX export in ONNX Runtime."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime
import tensorflow as tf

from kquant.core import Interface, Runner

INTERFACE_KEY = "kquant.interface"
"""Where the model's metadata keeps its interface."""

_FATAL = 4


def session_options() -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    # Without VNNI, sums of uint8 times int8 saturate. There, and only there, this makes the
    # weights uint8.
    options.add_session_config_entry("session.x64quantprecision", "1")
    # By default, a weights-only matmul would round its input to int8.
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    options.log_severity_level = _FATAL  # Errors are raised; they need not be printed too.
    return options


def read(path: Path) -> tuple[Interface, Runner]:
    session = onnxruntime.InferenceSession(path, session_options(), ["CPUExecutionProvider"])
    interface = Interface.from_json(session.get_modelmeta().custom_metadata_map[INTERFACE_KEY])
    names = [spec.name for spec in session.get_inputs()]

    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        if all(x.shape[:1] == (0,) and x.dtype.kind in "fiub" for x in inputs):
            # A Reshape cannot infer a length from an empty batch.
            results = run([np.zeros((1, *x.shape[1:]), x.dtype) for x in inputs])
            pairs = zip(results, interface.outputs, strict=True)
            return [y[:0] if spec.shape[:1] == (None,) else y for y, spec in pairs]
        return session.run(None, dict(zip(names, map(_decoded, inputs), strict=True)))

    return interface, run


def _decoded(x: np.ndarray) -> np.ndarray:
    """ONNX Runtime takes text as `str`. It reads bytes as their `repr`, or past their end."""
    return np.vectorize(tf.compat.as_str, [object])(x) if x.dtype.kind in "OS" else x
