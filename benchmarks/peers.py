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
from functools import cached_property, partial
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
FLOAT_TFLITE, FLOAT_ORT = "float .tflite", "float .onnx"
INPUT, OUTPUT = "image:0", "Identity:0"


def by_name(x):
    """Text comes as a dict of arrays, and an image as one."""
    return x if isinstance(x, dict) else {"image": x}


def feed(x, names):
    """The array for each of a file's inputs. Converters add to the names."""
    if not isinstance(x, dict):
        return [x]
    return [next(array for key, array in x.items() if key in name) for name in names]


def digest(data):
    return hashlib.sha256(b"".join(x.tobytes() for x in by_name(data).values())).hexdigest()[:10]


def reason(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:240]}"


class Workshop:
    """Makes the peers' files for one model with one output.

    A transformer gets what each tool advises for one: dynamic ranges, or NNCF's own preset.
    """

    def __init__(self, name, model, calibration, is_transformer=False, folder=None):
        self.model, self.calibration, self.is_transformer = model, calibration, is_transformer
        self.folder = folder or ROOT / "build" / "peers" / f"{name}-{digest(calibration)}"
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

    def runner(self, peer, like, **options):
        """A function that runs the peer's file on NumPy batches shaped as `like` is."""
        return PEERS[peer][2](self.path(peer), like, **options)

    @cached_property
    def frozen(self):
        specs = {
            name: tf.TensorSpec((None, *x.shape[1:]), x.dtype, name)
            for name, x in by_name(self.calibration).items()
        }
        function = tf.function(lambda x: self.model(x, training=False), autograph=False)
        return convert_variables_to_constants_v2(
            function.get_concrete_function(specs.get("image", specs))
        )

    @property
    def input_names(self):
        return [x.name for x in self.frozen.inputs]

    def samples(self):
        """Each by itself, in the order of the frozen function's inputs."""
        arrays = feed(self.calibration, self.input_names)
        return [[x[None] for x in sample] for sample in zip(*arrays, strict=True)]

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
    in_tensorflow(path, x)(x)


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


def build_tflite(shop, path, quantizes=True):
    converter = tf.lite.TFLiteConverter.from_concrete_functions([shop.frozen])
    converter.optimizations = [tf.lite.Optimize.DEFAULT] if quantizes else []
    if quantizes and not shop.is_transformer:
        converter.representative_dataset = shop.samples
    start = time.perf_counter()
    path.write_bytes(converter.convert())
    return made(start, "tensorflow")


def build_float_onnx(shop, path):
    import tf2onnx

    graph, start = shop.frozen.graph.as_graph_def(), time.perf_counter()
    for node in [node for node in graph.node if node.op == "Erfc"]:  # tf2onnx lacks Keras's gelu.
        one = graph.node.add(name=f"{node.name}/one", op="Const", attr={"dtype": node.attr["T"]})
        one.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(1.0))
        erf = graph.node.add(name=f"{node.name}/erf", op="Erf", input=node.input, attr=node.attr)
        node.op, node.input[:] = "Sub", [one.name, erf.name]
    tf2onnx.convert.from_graph_def(
        graph, input_names=shop.input_names, output_names=[OUTPUT], opset=17, output_path=path
    )
    return made(start, "tf2onnx")


def build_ort(shop, path):
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        feeds = (dict(zip(shop.input_names, sample, strict=True)) for sample in shop.samples())

        def get_next(self):
            return next(self.feeds, None)

    start = time.perf_counter() - shop.build(FLOAT_ORT)["seconds"]
    with tempfile.TemporaryDirectory() as folder:
        prepared = f"{folder}/prepared.onnx"
        quantization.quant_pre_process(shop.path(FLOAT_ORT), prepared, skip_symbolic_shape=True)
        if shop.is_transformer:
            quantization.quantize_dynamic(prepared, path, ["MatMul", "Gather"], per_channel=True)
        else:
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_static(
                prepared, path, Reader(), per_channel=True, activation_type=unsigned
            )
    return made(start, "onnxruntime")


def build_nncf(shop, path):
    import nncf
    import openvino

    with tempfile.TemporaryDirectory() as folder:
        source, start = shop.write_frozen(folder), time.perf_counter()
        samples = [dict(zip(shop.input_names, sample, strict=True)) for sample in shop.samples()]
        kind = nncf.ModelType.TRANSFORMER if shop.is_transformer else None
        model = nncf.quantize(
            openvino.convert_model(source), nncf.Dataset(samples), model_type=kind
        )
        openvino.save_model(model, path, compress_to_fp16=False)
    return made(start, "nncf")


def read_graph(path):
    return tf.compat.v1.GraphDef.FromString(Path(path).read_bytes())


def in_tensorflow(path, like):
    graph = read_graph(path)
    imported = tf.compat.v1.wrap_function(lambda: tf.import_graph_def(graph, name=""), [])
    function = imported.prune(INPUT, OUTPUT)
    return lambda x: function(tf.constant(x)).numpy()


def in_litert(path, like):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path), num_threads=THREADS)
    sources = {each["name"]: each["index"] for each in interpreter.get_input_details()}
    result = interpreter.get_output_details()[0]["index"]
    for source, x in zip(sources.values(), feed(like, sources), strict=True):
        interpreter.resize_tensor_input(source, x.shape)
    interpreter.allocate_tensors()

    def run(x):
        for source, array in zip(sources.values(), feed(x, sources), strict=True):
            interpreter.set_tensor(source, array)
        interpreter.invoke()
        return interpreter.get_tensor(result)

    return run


def in_onnxruntime(path, like):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    # Its threads still spin within a call, but not on into the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return lambda x: session.run(None, dict(zip(names, feed(x, names), strict=True)))[0]


def in_openvino(path, like, exact=False):
    """`exact` keeps in float32 what is not int8; by default OpenVINO may use fewer bits there."""
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    names = [each.any_name for each in model.inputs]
    model.reshape({name: x.shape for name, x in zip(names, feed(like, names), strict=True)})
    options = {"INFERENCE_NUM_THREADS": THREADS, "ENABLE_CPU_PINNING": False}
    if exact:
        options |= {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
    compiled = core.compile_model(model, "CPU", options)
    return lambda x: compiled(feed(x, names))[0]


# For each peer: its file, what builds it and what runs it.
PEERS = {
    INC: ("inc.pb", build_inc, in_tensorflow),
    TFLITE: ("converter.tflite", build_tflite, in_litert),
    ORT: ("ort.onnx", build_ort, in_onnxruntime),
    NNCF: ("nncf.xml", build_nncf, in_openvino),
    FLOAT_TFLITE: ("float.tflite", partial(build_tflite, quantizes=False), in_litert),
    FLOAT_ORT: ("float.onnx", build_float_onnx, in_onnxruntime),
}
QUANTIZERS = (INC, TFLITE, ORT, NNCF)


def markdown(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


if __name__ == "__main__":
    {"inc_quantize": inc_quantize, "inc_trial": inc_trial}[sys.argv[1]](*sys.argv[2:])
