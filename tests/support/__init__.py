"""What many tests share."""

import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from models import samples, settled
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import kquant
from kquant.converters.freeze import freeze
from kquant.converters.passes import optimize
from kquant.converters.tensorflow.onednn import kernels
from kquant.converters.tensorflow.serving import Serving
from kquant.core import ops
from kquant.core.graph import Graph, Node
from kquant.core.metrics import sqnr
from support import reference

ROOT = Path(__file__).parents[2]

XLA_MATMUL = "BatchMatMulV3"
"""TensorFlow's op for a product with an int32 result."""

TINY = {"force_int8": True}
"""For a test that counts int8 kernels in layers so small that the cost rule would skip them."""

PLAIN = {"calibrator": "minmax", "compensated_rounding": False, "bias_correction": False}
"""For a test that needs the exact ranges of its data, or weights that are rounded to nearest."""


def model_of(shape, body, **input_options):
    """A Functional model from a function of one input, with nothing left at its initial value."""
    inputs = keras.Input(shape, **input_options)
    return randomized(keras.Model(inputs, body(inputs)))


def randomized(model):
    generator = np.random.default_rng(1)
    for variable in model.weights:
        if variable.name in ("bias", "beta", "alpha"):
            variable.assign(generator.normal(0, 0.2, variable.shape))
        elif variable.name == "gamma":
            signs = generator.choice([1, 1, 1, -1], variable.shape)
            variable.assign(signs * generator.uniform(0.3, 2, variable.shape))
    has_norm = any(variable.name == "moving_mean" for variable in model.weights)
    return settled(model, samples(model, 8, length=16)) if has_norm else model


def conv(filters=8, size=3, **options):
    return layers.Conv2D(filters, size, **{"padding": "same", **options})


def headed(body):
    """`body` with an int8 head on each result. An output is never rounded, and these then are."""
    return lambda x: keras.tree.map_structure(lambda y: layers.Dense(4)(y), body(x))


def quantized(model, data=None, **options):
    """`model` calibrated with the default Config, apart from `options`."""
    config = kquant.Config(**options)
    data = samples(model, 32, length=16) if data is None else data
    return kquant.quantize_model(model, data, config=config)


def integer_graph(qmodel, skip_small=False):
    return optimize(freeze(qmodel.simulation, skip_small))


def op_counts(graph):
    return Counter(type(node.op).__name__ for node in graph.nodes)


def assert_close(expected, actual, floor):
    """Each output is within `floor` dB."""
    for want, got in zip(keras.tree.flatten(expected), keras.tree.flatten(actual), strict=True):
        assert np.shape(want) == np.shape(got)
        assert np.array_equal(np.isfinite(want), np.isfinite(got))
        assert sqnr(want, got) >= floor, f"{sqnr(want, got):.1f} dB, not {floor:.1f}"


def round_trip(model, path, data=None, floor=25, **options):
    """Quantize and export; hold the simulation to the float model and the file to both."""
    data = samples(model, 32, length=16) if data is None else data
    qmodel = quantized(model, data, **options)
    qmodel.export(path)
    simulated = qmodel(data)
    assert_close(model(data), simulated, floor)
    assert_close(simulated, kquant.load(path)(data), floor + 5)
    return qmodel


def fast_path(path):
    """The nodes of a SavedModel's compiled path. Of those that XLA compiles, only int8 matmuls."""
    stored = SavedModel.FromString((Path(path) / "saved_model.pb").read_bytes())
    functions = stored.meta_graphs[0].graph_def.library.function
    bodies = [function.node_def for function in functions]
    compiled = {f.signature.name: f.node_def for f in functions if "_XlaMustCompile" in f.attr}
    fused = (kernels.CONV, kernels.DEPTHWISE)

    def inside(body):
        names = (node.attr["f"].func.name for node in body if "f" in node.attr)
        return [node for name in names for node in compiled.get(name, ())]

    def rank(body):
        return bool(inside(body)), sum(node.op in fused for node in body), -len(body)

    body = max(bodies, key=rank)
    return [*body, *(node for node in inside(body) if node.op == XLA_MATMUL)]


def kernel_counts(path):
    """How often each op runs on the fast path. Fused ops are spelled as "Conv+BiasAdd+Relu"."""
    short = {kernels.CONV: "Conv", kernels.DEPTHWISE: "Depthwise", XLA_MATMUL: "Xla+BiasAdd"}

    def label(node):
        fused = node.attr["fused_ops"].list.s if node.op in short else []
        return "+".join([short.get(node.op, node.op), *(name.decode() for name in fused)])

    return Counter(map(label, fast_path(path)))


def count(counts, *words):
    return sum(n for label, n in counts.items() if set(words) <= set(label.split("+")))


def assert_nodes_match_reference(graph, inputs, engine=None):
    """Each node on the real kernels, fed the reference's qvalues, is within one step of it."""
    values = reference.run(graph, inputs)
    alone = [node for node in graph.nodes if any(graph.tensors[t].qparams for t in node.outputs)]
    # Side by side in one graph, since each graph takes a moment to set up.
    fed = {f"{node.output}/{t}": t for node in alone for t in node.inputs}
    tensors = {**graph.tensors}
    nodes = []
    for name, tensor in fed.items():  # The copy lets the emitter choose int8 or uint8.
        tensors[name] = tensors[f"{name}/copy"] = graph.tensors[tensor]
        nodes.append(Node("copy", ops.Identity(), (name,), (f"{name}/copy",)))
    for node in alone:
        nodes.append(replace(node, inputs=tuple(f"{node.output}/{t}/copy" for t in node.inputs)))
    apart = Graph(tuple(nodes), tensors, tuple(fed), tuple(node.output for node in alone))
    if not alone:
        return
    serving = Serving(apart, engine)
    run = tf.function(lambda *inputs: serving(inputs), autograph=False)
    for node, result in zip(alone, run(*(values[t] for t in fed.values())), strict=True):
        qvalues = result.numpy().astype(int)
        assert qvalues.shape == values[node.output].shape, node.name
        assert np.abs(qvalues - values[node.output]).max() <= 1, node.name


def assert_groups_match_reference(qmodel, inputs):
    """Each quantize-aware layer, fed the reference's qvalues, is within one step of it."""
    graph = freeze(qmodel.simulation)
    values = reference.run(graph, inputs)
    checked = []

    def quantize(quantizer, x):
        y, name = quantizer(x), f"{quantizer.spec.tensor}_quantized"
        if name not in values:
            return y
        qparams = graph.qparams(name)
        assert np.abs(qparams.quantize(y.numpy()) - values[name].astype(int)).max() <= 1, (
            quantizer.name
        )
        checked.append(name)
        return tf.constant(qparams.dequantize(values[name]))

    qmodel.simulation.run([tf.constant(x) for x in inputs], quantize=quantize)
    return checked


def run_python(code, *args, env=None, timeout=600):
    """Run `code` in a new process, and return what it printed."""
    tests = Path(os.environ.get("PYTEST_CURRENT_TEST", "tests/").split("::")[0]).parent
    paths = os.pathsep.join(str(ROOT / folder) for folder in ("", "tests", "benchmarks", tests))
    result = subprocess.run(
        [sys.executable, "-c", code, *map(str, args)],
        env={**os.environ, "PYTHONPATH": paths, **(env or {})},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert result.returncode == 0, (
        f"exit {result.returncode}\n{result.stdout[-500:]}\n{result.stderr[-3000:]}"
    )
    return result.stdout


def train_and_export(model, path, **options):
    """Take one training step and export, which checks the file against the simulation."""
    x = samples(model, 4)
    qmodel = quantized(model, x, **options)
    qmodel.compile(keras.optimizers.SGD(1e-4), teacher=model)
    qmodel.freeze_batch_norm()
    assert np.isfinite(qmodel.train_on_batch(x))
    return qmodel.export(path)


FORMATS = ("int8", "int8.onnx", "int8.tflite")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, "float32")


def exported(qmodel, folder, formats=FORMATS):
    """The model in each format, loaded."""
    for name in formats:
        qmodel.export(folder / name)
        yield kquant.load(folder / name)


def by_channel(exact, actual, axis=-1):
    """Each channel's SQNR about its mean, over the entries that no mask has filled.

    It is written apart from kquant's own measure, so that it can catch that out.
    """
    exact, actual = (np.moveaxis(np.asarray(y, "float64"), axis, 0) for y in (exact, actual))
    live = np.abs(exact) < 1e8
    assert exact.shape == actual.shape and np.all(np.abs(actual[~live]) > 1e7)
    pairs = ((want[kept], got[kept]) for want, got, kept in zip(exact, actual, live, strict=True))
    return np.array([sqnr(want - want.mean(), got - want.mean()) for want, got in pairs])


def assert_right_everywhere(model, x, folder, floor=30, formats=FORMATS, axis=-1, **options):
    """Each channel of each file is within `floor` dB of the float model. Returns the qmodel."""
    qmodel = quantized(model, x, **options)
    exact = keras.tree.flatten(model(x))
    for name, run in zip(formats, exported(qmodel, folder, formats), strict=True):
        for want, got in zip(exact, keras.tree.flatten(run(x)), strict=True):
            assert by_channel(want, got, axis).min() >= floor, (name, by_channel(want, got, axis))
    return qmodel
