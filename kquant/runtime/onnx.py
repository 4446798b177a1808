"""Runs an ONNX export in ONNX Runtime."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime
import tensorflow as tf

from kquant.core import Interface, Runner

INTERFACE_KEY = "kquant.interface"
"""Where the model's metadata keeps its interface."""

EXACT_KEY = "kquant.exact_sums"
"""Its presence says that the file needs no session option. Those of kquant 0.3 and before do."""

_FATAL = 4


def _open(path: Path, entries: dict[str, str]) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL  # Errors are raised; they need not be printed too.
    for entry in entries.items():
        options.add_session_config_entry(*entry)
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def read(path: Path) -> tuple[Interface, Runner]:
    session = _open(path, {})
    metadata = session.get_modelmeta().custom_metadata_map
    interface = Interface.from_json(metadata[INTERFACE_KEY])
    if EXACT_KEY not in metadata:
        # Their sums saturate unless weights are uint8, and a weights-only matmul would round.
        careful = ("session.x64quantprecision", "session.qdq_matmulnbits_accuracy_level")
        session = _open(path, dict.fromkeys(careful, "1"))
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
