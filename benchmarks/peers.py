"""Other int8 quantizers, with their defaults and per-channel weights, and their runtimes.

Their files are slow to make, so they are kept in build/peers, by model name and calibration set.
So are their failures. Delete a model's folder there to make its files again.
"""

import hashlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

# These switch telemetry off, and count only if they are set before the runtimes are imported.
os.environ.update(CI="true", NNCF_CI="1", OPENVINO_TELEMETRY_OPTOUT="1", ORT_DISABLE_TELEMETRY="1")

THREADS = 2
ROOT = Path(__file__).resolve().parent.parent
INC_PYTHON = Path(os.environ.get("INC_VENV", ROOT / ".venv-inc")).absolute() / "bin" / "python"
INC, TFLITE, ORT, NNCF = "Neural Compressor", "TFLite converter", "ONNX Runtime", "NNCF + OpenVINO"
INPUT, OUTPUT = "image:0", "Identity:0"


def digest(array):
    return hashlib.sha256(array.tobytes()).hexdigest()[:10]


def reason(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:240]}"


class Workshop:
    """Makes the peers' files for one model with one input and one output."""

    def __init__(self, name, model, calibration):
        self.model, self.calibration = model, calibration
        self.folder = ROOT / "build" / "peers" / f"{name}-{digest(calibration)}"
        self.folder.mkdir(parents=True, exist_ok=True)

    def path(self, peer):
        return self.folder / PEERS[peer][0]

    def build(self, peer):
        """The `seconds` and `version` that made the peer's file, or the `error` that it met."""
        note = self.folder / f"{self.path(peer).name}.json"
        if note.exists():
            return json.loads(note.read_text())
        if peer == INC and not INC_PYTHON.exists():
            return {"error": "not installed; run `make neural-compressor`"}
        try:
            record = PEERS[peer][1](self, self.path(peer))
        except Exception as error:  # Each peer has errors of its own.
            record = {"error": reason(error)}
        note.write_text(json.dumps(record))
        return record

    def runner(self, peer, shape, **options):
        """A function that runs the peer's file on a NumPy batch of `shape`."""
        return PEERS[peer][2](self.path(peer), shape, **options)

    @cached_property
    def frozen(self):
        spec = tf.TensorSpec((None, *self.calibration.shape[1:]), name="image")
        function = tf.function(lambda image: self.model(image, training=False), autograph=False)
        return convert_variables_to_constants_v2(function.get_concrete_function(spec))

    def write_frozen(self, folder):
        path = Path(folder, "float.pb")
        path.write_bytes(self.frozen.graph.as_graph_def().SerializeToString())
        return path


def made(start, package):
    return {"seconds": time.perf_counter() - start, "version": f"{package} {version(package)}"}


def build_inc(shop, path):
    def call(python, function, *args):
        command = [python, Path(__file__).resolve(), function.__name__, *args]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True)

    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "calibration.npy"), shop.calibration)
        result = call(INC_PYTHON, inc_quantize, shop.write_frozen(folder), path)
        if result.returncode:
            raise RuntimeError(f"quantizing failed: {how_it_ended(result)}")
        result = call(sys.executable, inc_trial, path)
        if result.returncode:
            raise RuntimeError(f"TensorFlow cannot run its graph: {how_it_ended(result)}")
        return json.loads(Path(folder, "record.json").read_text())


def how_it_ended(process):
    if process.returncode < 0:
        return signal.strsignal(-process.returncode)
    return process.stderr.strip().rpartition("\n")[2]


def inc_trial(path):
    """Some of its graphs crash TensorFlow, so each first runs in a process that can be spared."""
    x = np.load("calibration.npy")[:2]
    in_tensorflow(path, x.shape)(x)


def inc_quantize(source, path):
    """The part of `build_inc` that runs in Neural Compressor's own environment."""
    from neural_compressor.tensorflow import StaticQuantConfig, quantize_model

    class Batches(list):
        batch_size = 1

    batches = Batches((x[None], 0) for x in np.load("calibration.npy"))
    start, config = time.perf_counter(), StaticQuantConfig(weight_granularity="per_channel")
    model = quantize_model(read_graph(source), config, batches, len(batches))
    Path(path).write_bytes(model.graph_def.SerializeToString())
    Path("record.json").write_text(json.dumps(made(start, "neural-compressor-tf")))


def build_tflite(shop, path):
    converter = tf.lite.TFLiteConverter.from_concrete_functions([shop.frozen])
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([x[None]] for x in shop.calibration)
    start = time.perf_counter()
    path.write_bytes(converter.convert())
    return made(start, "tensorflow")


def build_ort(shop, path):
    import tf2onnx
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        feeds = ({INPUT: x[None]} for x in shop.calibration)

        def get_next(self):
            return next(self.feeds, None)

    graph, start = shop.frozen.graph.as_graph_def(), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        plain, prepared = f"{folder}/float.onnx", f"{folder}/prepared.onnx"
        tf2onnx.convert.from_graph_def(
            graph, input_names=[INPUT], output_names=[OUTPUT], opset=17, output_path=plain
        )
        quantization.quant_pre_process(plain, prepared, skip_symbolic_shape=True)
        quantization.quantize_static(
            prepared,
            path,
            Reader(),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
        )
    return made(start, "onnxruntime")


def build_nncf(shop, path):
    import nncf
    import openvino

    with tempfile.TemporaryDirectory() as folder:
        source, start = shop.write_frozen(folder), time.perf_counter()
        dataset = nncf.Dataset([x[None] for x in shop.calibration])
        model = nncf.quantize(openvino.convert_model(source), dataset)
        openvino.save_model(model, path, compress_to_fp16=False)
    return made(start, "nncf")


def read_graph(path):
    return tf.compat.v1.GraphDef.FromString(Path(path).read_bytes())


def in_tensorflow(path, shape):
    graph = read_graph(path)
    imported = tf.compat.v1.wrap_function(lambda: tf.import_graph_def(graph, name=""), [])
    function = imported.prune(INPUT, OUTPUT)
    return lambda x: function(tf.constant(x)).numpy()


def in_litert(path, shape):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path), num_threads=THREADS)
    source = interpreter.get_input_details()[0]["index"]
    result = interpreter.get_output_details()[0]["index"]
    interpreter.resize_tensor_input(source, shape)
    interpreter.allocate_tensors()

    def run(x):
        interpreter.set_tensor(source, x)
        interpreter.invoke()
        return interpreter.get_tensor(result)

    return run


def in_onnxruntime(path, shape):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    # Its threads still spin within a call, but not on into the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda x: session.run(None, {name: x})[0]


def in_openvino(path, shape, exact=False):
    """`exact` keeps in float32 what is not int8; by default OpenVINO may use fewer bits there."""
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape(list(shape))
    options = {"INFERENCE_NUM_THREADS": THREADS, "ENABLE_CPU_PINNING": False}
    if exact:
        options |= {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
    compiled = core.compile_model(model, "CPU", options)
    return lambda x: compiled(x)[0]


# For each peer: its file, what builds it and what runs it.
PEERS = {
    INC: ("inc.pb", build_inc, in_tensorflow),
    TFLITE: ("converter.tflite", build_tflite, in_litert),
    ORT: ("ort.onnx", build_ort, in_onnxruntime),
    NNCF: ("nncf.xml", build_nncf, in_openvino),
}


def markdown(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


if __name__ == "__main__":
    {"inc_quantize": inc_quantize, "inc_trial": inc_trial}[sys.argv[1]](*sys.argv[2:])
