"""What an export is, what it withstands, and that a failure never costs an earlier one."""

import errno
import itertools
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf
from keras import layers
from models import samples
from support import ROOT, assert_close, conv, model_of, quantized, run_python
from support.tiny import X, are_equal, ranges, tiny_model, values

import kquant
from kquant.converters.ir import IntLinear
from kquant.core.metrics import sqnr
from kquant.exporting import draft, staging
from kquant.exporting import export as exporting

ONLY_TENSORFLOW = """
import sys
sys.modules["kquant"] = None
import numpy as np, tensorflow as tf
saved, frozen, summing, folder = sys.argv[1:]
x, model = np.load(f"{folder}/x.npy"), tf.saved_model.load(saved)
with tf.Graph().as_default(), tf.compat.v1.Session() as session:
    tf.import_graph_def(tf.compat.v1.GraphDef.FromString(open(frozen, "rb").read()), name="")
    from_pb = session.run("head:0", {"image:0": x})
signature = model.signatures["serving_default"]
np.savez(f"{folder}/y.npz", model.serve(x), signature(image=x)["output_0"], from_pb)

def shape_of(function, *inputs):
    try:
        return tuple(function(*inputs).shape)
    except (TypeError, ValueError, tf.errors.OpError):
        return None

assert shape_of(model.serve, x[:0]) == (0, 3)
for value in (np.nan, np.inf, -np.inf, 1e38):
    assert shape_of(model.serve, np.full_like(x, value)) == (len(x), 3)
for bad in (x[0], x[None], x[..., :3], x[:, :5], x[:, :0]):
    assert shape_of(model.serve, bad) is None
    assert shape_of(lambda x: signature(image=tf.constant(x))["output_0"], bad) is None

model = tf.saved_model.load(summing)
def add(*shapes):
    return shape_of(model.serve, [tf.ones((*shape, 8)) for shape in shapes])

assert add((2, 7, 9), (2, 7, 9)) == (2, 5, 7, 8)
assert add((0, 7, 9), (0, 7, 9)) == (0, 5, 7, 8)
for other in [(2, 9, 7), (2, 5, 5), (2, 30, 30), (3, 7, 9), (0, 7, 9)]:
    assert add((2, 7, 9), other) is None, other
for other in [(1, 7, 9), (2, 3, 3)]:  # Keras would broadcast these.
    assert add((2, 7, 9), other) in (None, (2, 5, 7, 8)), other
    assert add(other, (2, 7, 9)) in (None, (2, 5, 7, 8)), other
for size in (0, 1, 2):  # Smaller than the kernel.
    assert add((2, size, 9), (2, size, 9)) in (None, (2, 0, 7, 8)), (size, add(*[(2, size, 9)] * 2))
"""

KILLED = """
import os, signal, sys
from pathlib import Path
from kquant.exporting.staging import staged
with staged(Path(sys.argv[1]), is_folder=True) as draft:
    draft.mkdir()
    (draft / "saved_model.pb").write_text("half")
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(scope="module")
def qmodel():
    return quantized(tiny_model(), X)


@pytest.fixture(scope="module")
def exports(qmodel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    for name in ("int8", "int8.pb"):
        qmodel.export(folder / name)
    return folder


@pytest.fixture
def earlier(exports, tmp_path):
    return shutil.copytree(exports, tmp_path / "earlier")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_tensorflow_alone_serves_it_and_no_input_crashes_it(qmodel, exports, tmp_path):
    inputs = [keras.Input((None, None, 8)) for _ in "ab"]
    sides = [conv(padding="valid")(x) for x in inputs]
    summing = keras.Model(inputs, conv()(layers.ReLU()(layers.Add()(sides))))
    assert any("Add" in name for name in quantized(summing).export(tmp_path / "sum").fusions)
    np.save(tmp_path / "x.npy", X)
    run_python(ONLY_TENSORFLOW, exports / "int8", exports / "int8.pb", tmp_path / "sum", tmp_path)
    assert_close([qmodel(X)] * 3, list(np.load(tmp_path / "y.npz").values()), 40)


def test_tfsm_layer(qmodel, exports):
    layer = keras.layers.TFSMLayer(str(exports / "int8"))
    model = keras.Sequential([keras.Input(X.shape[1:]), layer])
    assert_close(qmodel(X), model.predict(X, verbose=0), 40)
    by_signature = keras.layers.TFSMLayer(str(exports / "int8"), call_endpoint="serving_default")
    assert_close(qmodel(X), by_signature(X)["output_0"], 40)


@pytest.mark.parametrize("name", ["int8", "int8.pb"])
def test_load_takes_odd_batches_and_explains_wrong_ones(exports, name):
    loaded = kquant.load(exports / name)
    assert loaded(X[:0]).shape == (0, 3)
    poisoned = np.concatenate([X[:2], np.full_like(X[:1], np.nan)])
    np.testing.assert_array_equal(loaded(poisoned)[:2], loaded(X[:2].astype("float64")))
    for bad in (X[0], X[..., :3]):
        with pytest.raises(kquant.KQuantError, match="must have shape"):
            loaded(bad)


@pytest.mark.parametrize("mode", ["dynamic", "weights_only"])
def test_empty_batch_in_other_modes(mode, tmp_path):
    quantized(tiny_model(), X, mode=mode).export(tmp_path / "int8.pb")
    assert kquant.load(tmp_path / "int8.pb")(X[:0]).shape == (0, 3)


@pytest.mark.parametrize("name", ["int8", "int8.pb"])
def test_wrong_scale_fails_the_check_and_keeps_the_old_export(qmodel, earlier, name, monkeypatch):
    optimize = draft.optimize

    def faulty(graph):
        graph = optimize(graph)
        op = next(node.op for node in graph.nodes if isinstance(node.op, IntLinear))
        op.scale[...] *= 1.1
        return graph

    before = contents(earlier)
    monkeypatch.setattr(draft, "optimize", faulty)
    with pytest.raises(kquant.KQuantError, match="does not match the simulation"):
        qmodel.export(earlier / name)
    assert contents(earlier) == before


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ENOSPC, "No space left on device"),
        tf.errors.ResourceExhaustedError(None, None, "No space left on device"),
    ],
    ids=["python", "tensorflow"],
)
def test_full_disk_keeps_the_old_export(qmodel, earlier, error, monkeypatch):
    def save(module, path, *_):
        Path(path).mkdir()
        Path(path, "saved_model.pb").write_text("half")
        raise error

    before = contents(earlier)
    monkeypatch.setattr(tf.saved_model, "save", save)
    with pytest.raises(kquant.KQuantError, match="No space left"):
        qmodel.export(earlier / "int8")
    assert contents(earlier) == before


def test_kill_keeps_the_old_export(earlier):
    before = contents(earlier / "int8")
    killed = subprocess.run([sys.executable, "-c", KILLED, earlier / "int8"], cwd=ROOT)
    assert killed.returncode == -signal.SIGKILL
    assert contents(earlier / "int8") == before


@pytest.mark.parametrize("swaps_in_one_step", [True, False])
def test_replacing_keeps_the_users_own_files(earlier, swaps_in_one_step, monkeypatch):
    if not swaps_in_one_step:
        monkeypatch.setattr(staging.ctypes, "CDLL", lambda name: None)
    (earlier / "int8/labels.txt").write_text("cat")
    with staging.staged(earlier / "int8", is_folder=True) as draft:
        draft.mkdir()
        (draft / "saved_model.pb").write_text("new")
    assert (earlier / "int8/saved_model.pb").read_text() == "new"
    assert (earlier / "int8/labels.txt").read_text() == "cat"
    assert {path.name for path in earlier.iterdir()} == {"int8", "int8.pb"}


def test_what_is_not_an_export_is_never_replaced(qmodel, tmp_path):
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "folder.pb").mkdir()
    for name, cause in {
        ".": "not a kquant",
        "notes": "is a file",
        "folder.pb": "is a folder",
    }.items():
        with pytest.raises(kquant.KQuantError, match=cause):
            qmodel.export(tmp_path / name)
    assert contents(tmp_path) == {tmp_path / "notes": b"mine"}


def test_interrupted_calibration_changes_nothing(qmodel, monkeypatch):
    apply = kquant.calibration.choose_and_apply

    def interrupted(*args):
        apply(*args)
        assert not are_equal(before, values(qmodel.weights))
        raise KeyboardInterrupt

    before = values(qmodel.weights)
    monkeypatch.setattr(kquant.calibration, "choose_and_apply", interrupted)
    with pytest.raises(KeyboardInterrupt):
        kquant.calibrate(qmodel, X * 5)
    assert are_equal(before, values(qmodel.weights))


def test_export_holds_no_samples_and_no_paths(tmp_path):
    model = model_of(X.shape[1:], lambda x: layers.Lambda(lambda y: tf.sin(y))(conv()(x)))
    qmodel = quantized(model, X)
    for name in ("int8", "int8.pb"):
        qmodel.export(tmp_path / name)
    stored = b"".join(contents(tmp_path).values())
    for path in (tmp_path, ROOT, Path(tf.__file__).parent, ".kquant-"):
        assert str(path).encode() not in stored
    assert not any(pixel.tobytes() in stored for pixel in X.reshape(-1, 4))


def test_same_model_data_and_seed_give_the_same_integers():
    first, second = (kquant.quantize_model(tiny_model(), X) for _ in "ab")
    np.testing.assert_array_equal(ranges(first), ranges(second))
    for groups in zip(first.simulation.groups, second.simulation.groups, strict=True):
        assert are_equal(*(group.integer_form() for group in groups))


def test_model_past_the_size_limit_is_refused_early(qmodel, tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "SIZE_LIMIT", 100)
    monkeypatch.delattr(draft, "freeze")
    with pytest.raises(kquant.KQuantError, match="stops at 2 GB"):
        qmodel.export(tmp_path / "int8")


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("a.keras", {}, "qmodel.save"),
        ("a.pb", {"format": "onnx"}, "ends in '.onnx'"),
        ("a", {"format": "coreml"}, "must be one of"),
        ("a", {"integer_io": True}, "no option 'integer_io'"),
    ],
)
def test_bad_request(qmodel, tmp_path, name, options, cause):
    with pytest.raises(kquant.KQuantError, match=cause):
        qmodel.export(tmp_path / name, **options)


def test_a_sequential_built_by_a_call_takes_any_batch_size(tmp_path):
    model = keras.Sequential([layers.Dense(8, activation="relu"), layers.Dense(3)])
    x = np.random.default_rng(0).standard_normal((9, 5), "float32")
    model(x[:4])
    quantized(model, x).export(tmp_path / "model")
    assert_close(model(x), kquant.load(tmp_path / "model")(x), 25)


@pytest.mark.parametrize(
    "layer",
    [layers.SimpleRNN(4, stateful=True), layers.Lambda(lambda x: tf.reshape(x, (4, 6)))],
    ids=["stateful", "reshape"],
)
def test_a_sequential_that_needs_its_batch_size_keeps_it(layer):
    model = keras.Sequential([keras.Input((3, 2), batch_size=4), layer, layers.Dense(3)])
    assert kquant.quantize_model(model).input_shape == (4, 3, 2)


@pytest.mark.parametrize("is_text", [False, True], ids=["integers", "text"])
def test_lookup_tables_go_into_a_saved_model(tmp_path, is_text):
    if is_text:
        inputs, x = keras.Input((1,), dtype="string"), np.array([["a b"], ["c a"]] * 4, object)
        lookup = layers.TextVectorization(vocabulary=list("abc"), output_sequence_length=2)
    else:
        inputs, x = keras.Input((2,), dtype="int64"), np.array([[7, 30], [12, 7]] * 4)
        lookup = layers.IntegerLookup(vocabulary=[7, 12, 30])
    hidden = layers.Flatten()(layers.Embedding(5, 16)(lookup(inputs)))
    model = keras.Model(inputs, layers.Dense(4)(hidden))
    qmodel = quantized(model, x)
    qmodel.export(tmp_path / "model")
    assert_close(model(tf.constant(x)), kquant.load(tmp_path / "model")(x), 25)
    with pytest.raises(kquant.KQuantError, match="cannot hold the float64"):
        kquant.load(tmp_path / "model")(np.full(x.shape, 0.5))
    with pytest.raises(kquant.KQuantError, match="has a lookup table"):
        qmodel.export(tmp_path / "model.pb")


@pytest.mark.parametrize("file", ["int8", "int8.pb"])
def test_inputs_named_as_python_cannot_name_them(tmp_path, file):
    inputs = [keras.Input((4,), name=name) for name in ("in", "in_", "self", "a.b", "a_b", "é")]
    model = keras.Model(inputs, layers.Dense(3)(layers.Concatenate()(inputs)))
    x = list(np.random.default_rng(0).random((len(inputs), 16, 4), np.float32))
    quantized(model, x).export(tmp_path / file)
    assert_close(model(x), kquant.load(tmp_path / file)(x), 25)


@pytest.mark.parametrize("name", ["int8", "int8.pb"])
def test_a_dropped_model_takes_its_threads_with_it(exports, name):
    def serve():
        loaded = kquant.load(exports / name)
        loaded(np.zeros((1, *loaded.interface.inputs[0].shape[1:])))
        return {thread.id for thread in psutil.Process().threads()}

    first, second = serve(), serve()
    assert first - second
    assert len(second) <= len(first)


@pytest.mark.parametrize("file", ["int8", "int8.pb"])
def test_answers_share_memory_with_nothing(tmp_path, file):
    inputs = keras.Input((16,))
    y = layers.Dense(4)(inputs)
    fixed = layers.Lambda(lambda _: tf.range(16.0), output_shape=())(inputs)
    model = keras.Model(inputs, {0: y, 1: layers.Reshape((2, 2))(y), 2: inputs, 3: fixed})
    x = samples(model, 16)
    quantized(model, x).export(tmp_path / file)
    loaded = kquant.load(tmp_path / file)
    for start in range(16):  # TensorFlow copies no input that is aligned to 64 bytes.
        batch = x.ravel()[start : start + 64].reshape(4, 16)
        arrays = [batch, *loaded(batch).values(), *loaded(batch).values()]
        assert not any(np.shares_memory(*pair) for pair in itertools.combinations(arrays, 2))
    np.testing.assert_array_equal(loaded(x)[2], x)


def test_a_worker_loads_after_the_main_thread_returns(exports):
    script = """
import sys, threading, kquant
kquant.load(sys.argv[1])
def serve():
    threading.main_thread().join()
    print(kquant.load(sys.argv[1]).interface.inputs[0].dtype)
threading.Thread(target=serve).start()
"""
    assert run_python(script, exports / "int8").strip() == "float32"


def test_square_brackets_in_a_saved_models_path(exports, tmp_path):
    shutil.copytree(exports / "int8", tmp_path / "run[1]")
    with pytest.raises(kquant.KQuantError, match="square brackets"):
        kquant.load(tmp_path / "run[1]")


@pytest.mark.parametrize("kind", ["lstm", "shared", "nested"])
def test_a_stateful_layer_carries_its_state_between_calls(tmp_path, kind):
    rnn = layers.LSTM(8, stateful=True, return_sequences=True)
    body = {"lstm": rnn, "shared": lambda x: rnn(rnn(x)), "nested": layers.Bidirectional(rnn)}[kind]
    inputs = keras.Input((2, 8), batch_size=4)
    model = keras.Model(inputs, layers.Dense(4)(body(inputs)))
    x = samples(model, 4)
    qmodel = quantized(model, x)
    qmodel.export(tmp_path / "model")
    loaded, plain = kquant.load(tmp_path / "model"), tf.saved_model.load(tmp_path / "model")
    expected = [model(x) for _ in range(3)]
    assert sqnr(expected[0], expected[1]) < 20
    simulated = [qmodel(x) for _ in expected]
    assert_close(expected[0], simulated[0], 25)
    for run in (loaded, plain.serve):
        assert_close(simulated, [run(x) for _ in expected], 40)
    with pytest.raises(kquant.KQuantError, match="keeps a state"):
        qmodel.export(tmp_path / "model.pb")
