"""Odd input works, or gets a KQuantError that names the cause."""

import itertools
import json
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from support import assert_close, quantized
from support.tiny import X, Y, are_equal, ranges, tiny_model, values

import kquant
from kquant.backend import data
from kquant.core.interface import INTERFACE_FILE, Interface, TensorSpec

PIXELS = np.random.default_rng(0).integers(0, 256, X.shape).astype("float32")


def refused(cause):
    return pytest.raises(kquant.KQuantError, match=cause)


def dataset(*arrays):
    return tf.data.Dataset.from_tensor_slices(arrays if len(arrays) > 1 else arrays[0])


def poisoned(array, value):
    array = np.array(array)
    array.flat[-1] = value
    return array


def used_up():
    generator = (x for x in [X])
    next(generator)
    return generator


def refilled_buffer():
    buffer = np.empty_like(PIXELS[:4])
    for batch in np.split(PIXELS, 8):
        buffer[:] = batch
        yield buffer


class Pixels(keras.utils.PyDataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return np.split(PIXELS, 4)[index], np.split(Y, 4)[index]


@pytest.fixture(scope="module")
def qmodel():
    return quantized(tiny_model(), PIXELS)


FORMS = {
    "float64": lambda: PIXELS.astype("float64"),
    "uint8": lambda: PIXELS.astype("uint8"),
    "tensor": lambda: tf.constant(PIXELS),
    "nested lists": PIXELS.tolist,
    "list of samples": lambda: list(PIXELS),
    "list of batches": lambda: np.split(PIXELS, [3, 20]),
    "by name": lambda: {"image": PIXELS},
    "with labels": lambda: (PIXELS, Y),
    "labelled dataset": lambda: dataset(PIXELS, Y).batch(5),
    "weighted dataset": lambda: dataset(PIXELS, Y, Y[:, 0]).batch(5),
    "unbatched dataset": lambda: dataset(PIXELS),
    "PyDataset": Pixels,
    "generator": lambda: ((x, None) for x in np.split(PIXELS, 8)),
    "generator of lists": lambda: ([x, x] for x in np.split(PIXELS, 8)),
    "generator of lists of samples": lambda: (list(x) for x in np.split(PIXELS, 16)),
    "generator with one buffer": refilled_buffer,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_is_read_alike(qmodel, form):
    read = [x for (x,) in data.batches(FORMS[form](), qmodel.interface, 16)]
    assert are_equal(read, np.split(PIXELS, 2))
    assert {x.dtype.name for x in read} == {"float32"}


@pytest.mark.parametrize(
    "form", [list, dataset, lambda x: dataset(x).batch(3), lambda x: dataset(x[..., 0]).batch(3)]
)
def test_grey_image_of_any_size_is_not_taken_for_a_batch(form):
    grey, interface = (
        PIXELS[..., :1],
        Interface((TensorSpec("x", (None,) * 3 + (1,), "float32"),), (), 0, 0),
    )
    assert are_equal(*data.batches(form(grey), interface, 32), [grey])


def test_form_of_data_does_not_change_the_ranges(qmodel):
    other = quantized(tiny_model(), FORMS["generator"]())
    np.testing.assert_array_equal(ranges(other), ranges(qmodel))
    kquant.calibrate(other, dataset(PIXELS).batch(8).repeat(), steps=4)
    np.testing.assert_array_equal(ranges(other), ranges(qmodel))


BAD_DATA = {
    "no samples": (lambda: X[:0], "empty"),
    "empty list": (list, "empty"),
    "empty dataset": (lambda: dataset(X).take(0), "empty"),
    "used-up generator": (used_up, "used up"),
    "NaN": (lambda: poisoned(X, np.nan), "'image' holds NaN"),
    "infinity": (lambda: poisoned(X, np.inf), "infinity"),
    "overflow": (lambda: poisoned(X.astype("float64"), 1e300), "infinity"),
    "channels": (lambda: X[..., :3], "must have shape"),
    "rank": (lambda: X[0], "batch first"),
    "input name": (lambda: {"picture": X}, r"picture.*image"),
    "endless": (lambda: dataset(X).batch(8).repeat(), "`steps`"),
    "text": (lambda: np.full(X.shape, "a"), "takes float32"),
    "path": (lambda: "samples.npy", "Load the samples"),
    "None": (lambda: None, "NoneType"),
}


@pytest.mark.parametrize("fault", BAD_DATA)
def test_bad_data_is_named_and_changes_nothing(qmodel, fault):
    make, cause = BAD_DATA[fault]
    before = values(qmodel.weights)
    with refused(cause):
        kquant.calibrate(qmodel, make())
    assert are_equal(before, values(qmodel.weights))


def test_endless_generator_is_cut_short(qmodel):
    with pytest.warns(UserWarning, match="never end"):
        read = sum(len(x) for (x,) in data.batches(itertools.repeat(X), qmodel.interface, 512))
    assert read == data.STREAM_LIMIT
    with refused("positive whole number"):
        kquant.calibrate(qmodel, X, steps=0)


@pytest.mark.parametrize(("layer", "value"), [("conv", np.nan), ("norm", np.inf), ("head", np.nan)])
def test_weights_that_are_not_finite_are_named(qmodel, layer, value, tmp_path):
    weight = qmodel.get_layer(layer).weights[0]
    before = weight.numpy()
    weight.assign(poisoned(before, value))
    try:
        with refused("NaN or infinit"):
            qmodel.export(tmp_path / "int8.pb")
        with refused("NaN or infinit"):
            quantized(kquant.to_float(qmodel), X)
    finally:
        weight.assign(before)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_training_batch_that_is_not_finite_spares_the_ranges(value):
    qmodel = quantized(tiny_model(), X)
    qmodel.freeze_batch_norm()
    qmodel(poisoned(X, value), training=True)
    assert_close(tiny_model()(X), qmodel(X), 25)


def test_wrong_kinds_of_model(qmodel, monkeypatch):
    with refused("not built"):
        kquant.quantize_model(keras.Sequential([layers.Dense(2)]))
    for model in (qmodel, keras.Sequential([keras.Input(X.shape[1:]), qmodel])):
        with refused("already quantized"):
            kquant.quantize_model(model)
    for not_a_model in ("model.keras", layers.Dense(2), None):
        with refused("Expected a keras.Model"):
            kquant.quantize_model(not_a_model)
    model = tiny_model()
    with refused("kquant.Config"):
        kquant.quantize_model(model, config={"weight_bits": 4})
    with refused("quantize_model"):
        kquant.export(model, "unwritten")
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    with refused("KERAS_BACKEND=tensorflow"):
        kquant.quantize_model(model)


def test_channels_first_stays_float_and_right(tmp_path):
    first = layers.Conv2D(4, 3, data_format="channels_first", name="first")
    model = keras.Sequential([keras.Input(X.shape[1:]), first, layers.Flatten(), layers.Dense(3)])
    report = quantized(model, X).export(tmp_path / "int8")
    assert "channels_first" in report.float_layers["first"]
    assert_close(model(X), kquant.load(tmp_path / "int8")(X), 25)


def test_float64_input_is_named_as_the_reason_for_float():
    model = keras.Sequential([keras.Input((4,), dtype="float64"), layers.Dense(3, name="head")])
    assert "input is float64" in kquant.summary(kquant.quantize_model(model)).float_layers["head"]


def test_options_from_numpy_can_be_saved_and_wrong_switches_are_named():
    rule = kquant.Rule("head", weight_bits=np.int64(6), per_channel=np.False_)
    config = kquant.Config(rules=rule, weight_bits=np.int64(4), reduce_range=np.True_)
    assert kquant.Config.from_dict(json.loads(json.dumps(config.to_dict()))) == config
    for name, value in {"per_channel": "no", "rules": None}.items():
        with refused(f"`{name}` must be"):
            kquant.Config(**{name: value})


def test_remote_path_is_not_taken_for_a_local_folder(qmodel, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with refused("gs:// is not a local path"):
        qmodel.export("gs://bucket/int8")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", [".pb", ".onnx", ".tflite", ".keras", ""])
@pytest.mark.parametrize("content", [b"", b"not a model" * 9], ids=["empty", "text"])
def test_foreign_file(suffix, content, tmp_path):
    with refused("no file or folder"):
        kquant.load(path := tmp_path / f"model{suffix}")
    path.write_bytes(content)
    with refused("kquant"):
        kquant.load(path)


def test_truncated_foreign_or_newer_export(qmodel, tmp_path):
    for name, part in {"int8.pb": "int8.pb", "int8": "int8/saved_model.pb"}.items():
        qmodel.export(tmp_path / name)
        whole = (tmp_path / part).read_bytes()
        (tmp_path / part).write_bytes(whole[: len(whole) // 2])
        with refused("damaged"):
            kquant.load(tmp_path / name)
    stored = tmp_path / "int8" / INTERFACE_FILE
    stored.write_text(stored.read_text().replace('"format_version": 1', '"format_version": 2'))
    with refused("Upgrade kquant"):
        kquant.load(tmp_path / "int8")
    shutil.rmtree(stored.parent)
    with refused("not a kquant export"):
        kquant.load(tmp_path / "int8")
