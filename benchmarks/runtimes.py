"""Runs exports in each runtime as it comes, with no kquant.

Usage: runtimes.py EXPORTS RESULTS [RUNTIME ...]. For each NAME.npz of inputs in the folder
EXPORTS, it runs NAME, NAME.onnx and NAME.tflite, and saves their last outputs in RESULTS/NAME.npz.
"""

import os
import sys
from pathlib import Path

import numpy as np


def tensorflow(path, inputs, signature="serve"):
    import tensorflow as tf

    model = tf.saved_model.load(path)
    function = model.signatures[signature]
    names = sorted(function.structured_input_signature[1])
    outputs = function(**dict(zip(names, map(tf.constant, inputs), strict=True)))
    return outputs[max(outputs)]


def without_xla(path, inputs):
    return tensorflow(path, inputs, "serving_default")


def onnxruntime(path, inputs):
    from onnxruntime import InferenceSession

    session = InferenceSession(f"{path}.onnx")
    names = (spec.name for spec in session.get_inputs())
    return session.run(None, dict(zip(names, inputs, strict=True)))[-1]


def openvino(path, inputs):
    os.environ["CI"] = "true"  # Or importing it sends telemetry.
    os.environ.pop("ONEDNN_VERBOSE", None)  # Its own oneDNN fails while it logs some transposes.
    from openvino import Core

    model = Core().compile_model(f"{path}.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return model(inputs)[len(model.outputs) - 1]


def litert(path, inputs):
    from ai_edge_litert.interpreter import Interpreter

    run = Interpreter(f"{path}.tflite").get_signature_runner()
    outputs = run(**dict(zip(sorted(run.get_input_details()), inputs, strict=True)))
    return outputs[max(outputs)]


RUNTIMES = {run.__name__: run for run in (tensorflow, without_xla, onnxruntime, openvino, litert)}

if __name__ == "__main__":
    exports, results, *chosen = sys.argv[1:]
    for file in sorted(Path(exports).glob("*.npz")):
        path, inputs = str(file.with_suffix("")), list(np.load(file).values())
        answers = {name: RUNTIMES[name](path, inputs) for name in chosen or RUNTIMES}
        np.savez(Path(results, file.name), **answers)
