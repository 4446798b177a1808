"""Runs a .tflite export."""

import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from kquant.core import Interface, Runner, TensorSpec

SIGNATURE = "serving_default"
METADATA = "kquant"


def read(path: Path) -> tuple[Interface, Runner]:
    content = path.read_bytes()  # Not mapped: a later export may replace the file.
    runner = _Runner(content)
    return runner.interface, runner


def input_names(interface: Interface) -> list[str]:
    """A signature's inputs are passed to a method by keyword, so none can be "self"."""
    names = interface.distinct_names(lambda name: "self_" if name == "self" else name)
    return names[: len(interface.inputs)]


def _stored_interface(content: bytes) -> Interface:
    model = schema.Model.GetRootAs(content)
    for entry in map(model.Metadata, range(model.MetadataLength())):
        if entry.Name() == METADATA.encode():
            return Interface.from_json(model.Buffers(entry.Buffer()).DataAsNumpy().tobytes())
    raise ValueError("it has no kquant metadata")


def _threads() -> int:
    """As many as TensorFlow was told to use, or else one for each CPU that we may run on."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return tf.config.threading.get_intra_op_parallelism_threads() or cpus or 1


class _Runner:
    """An interpreter holds the tensors of one call, so calls take turns."""

    def __init__(self, content: bytes) -> None:
        self._content, self._lock = content, threading.Lock()
        self._signature: Any = self._open()
        self.interface = _stored_interface(content)
        self._inputs = self._signature.get_input_details()
        self._outputs = self._signature.get_output_details()

    def _open(self) -> Any:
        interpreter = Interpreter(model_content=self._content, num_threads=_threads())
        return interpreter.get_signature_runner(SIGNATURE)

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        named = zip(input_names(self.interface), self.interface.inputs, inputs, strict=True)
        feed = {name: _encoded(x, spec, self._inputs[name]) for name, spec, x in named}
        with self._lock:
            # After a failure an interpreter is left half resized, so it is not used again.
            signature, self._signature = self._signature or self._open(), None
            results = signature(**feed)
            self._signature = signature
        return [
            _decoded(results[spec.name], spec, self._outputs[spec.name])
            for spec in self.interface.outputs
        ]


def _encoded(x: np.ndarray, spec: TensorSpec, details: dict[str, Any]) -> np.ndarray:
    if spec.dtype == "float32" and details["dtype"] == np.int8:
        scale, zero_point = details["quantization"]
        return np.clip(np.rint(x / scale) + zero_point, -128, 127).astype(np.int8)
    return np.ascontiguousarray(x)


def _decoded(y: np.ndarray, spec: TensorSpec, details: dict[str, Any]) -> np.ndarray:
    if spec.dtype == "float32" and y.dtype == np.int8:
        scale, zero_point = details["quantization"]
        return (y.astype(np.float32) - zero_point) * np.float32(scale)
    return y
