"""`.keras` files: they load anywhere, training resumes, and old ones stay readable."""

import json
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from models import samples
from support import ROOT, conv, model_of, quantized, run_python
from support.tiny import X, Y, are_equal, ranges, tiny_model

import kquant

FIXTURES = ROOT / "tests/fixtures"

RESUME = """
import sys, kquant, keras, numpy as np
from support.tiny import X, Y, tiny_model
qmodel = keras.models.load_model(f"{sys.argv[1]}/qat.keras")
loaded = qmodel(X)
qmodel.train_on_batch(X, Y)
np.savez(f"{sys.argv[1]}/y.npz", loaded, qmodel(X))
again = kquant.quantize_model(tiny_model(), X, config=qmodel.simulation.config)
np.savez(f"{sys.argv[1]}/calibrated.npz", *again.get_weights())
"""


class Gate(keras.Layer):
    def build(self, input_shape):
        self.gain = self.add_weight(input_shape[-1:], "random_normal")

    def call(self, x):
        return x * keras.ops.cos(self.gain)


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.conv, self.gate, self.head = layers.Conv2D(8, 3), Gate(), layers.Dense(3)

    def call(self, x):
        return self.head(keras.ops.mean(self.gate(keras.ops.relu(self.conv(x))), (1, 2)))


def edited(path, edit):
    """A copy of the stored file, with `edit` applied to its config."""
    with (
        zipfile.ZipFile(FIXTURES / "format1/tiny/model.keras") as old,
        zipfile.ZipFile(path, "w") as new,
    ):
        stored = json.loads(old.read("config.json"))
        edit(stored["config"])
        for name in old.namelist():
            new.writestr(name, json.dumps(stored) if name == "config.json" else old.read(name))
    return path


def test_new_process_gives_the_same_outputs_next_step_and_calibration(tmp_path):
    qmodel = quantized(tiny_model(), X)
    calibrated = qmodel.get_weights()
    qmodel.compile("adam", "mse")
    qmodel.train_on_batch(X, Y)
    qmodel.save(tmp_path / "qat.keras")
    run_python(RESUME, tmp_path)
    assert are_equal(calibrated, np.load(tmp_path / "calibrated.npz").values())
    loaded, stepped = np.load(tmp_path / "y.npz").values()
    np.testing.assert_array_equal(loaded, qmodel(X))
    qmodel.train_on_batch(X, Y)
    np.testing.assert_allclose(stepped, qmodel(X), atol=1e-5)


@pytest.mark.parametrize(
    "build",
    [Subclassed, lambda: keras.Sequential([layers.Conv2D(8, 3), Gate(), layers.Dense(3)])],
    ids=["subclassed", "custom layer"],
)
def test_users_own_classes(build, tmp_path):
    (model := build())(X)
    qmodel = quantized(model, X, weight_bits=6)
    qmodel.save(tmp_path / "qat.keras")
    loaded = keras.models.load_model(tmp_path / "qat.keras", {"Gate": Gate})
    np.testing.assert_array_equal(loaded(X), qmodel(X))
    np.testing.assert_array_equal(ranges(loaded), ranges(qmodel))
    assert kquant.summary(loaded).fusions == kquant.summary(qmodel).fusions
    assert loaded.simulation.config == qmodel.simulation.config


@pytest.mark.parametrize("damage", ["truncated", "flipped bit"])
def test_damaged_file_never_loads(damage, tmp_path):
    """Keras opens the archive before kquant is called, so `load_model`'s errors are its own."""
    whole = bytearray((FIXTURES / "format1/tiny/model.keras").read_bytes())
    if damage == "truncated":
        del whole[len(whole) // 2 :]
    else:
        whole[len(whole) // 2] ^= 1
    (path := tmp_path / "qat.keras").write_bytes(whole)
    with pytest.raises((ValueError, zipfile.BadZipFile), match=r"zip file|Bad CRC"):
        keras.models.load_model(path)
    path.write_bytes((FIXTURES / "format1/tiny/model.keras").read_bytes())
    assert keras.models.load_model(path)(X).shape == Y.shape


def test_load_tells_a_keras_file_from_a_damaged_export():
    with pytest.raises(kquant.KQuantError, match=r"is a Keras model.*load_model"):
        kquant.load(FIXTURES / "format1/tiny/model.keras")


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"format_version": 3}, "version 3.*Upgrade kquant"), ({"ops": []}, "same code")],
    ids=["newer version", "other layers"],
)
def test_file_that_cannot_be_trusted_is_refused(change, cause, tmp_path):
    path = edited(tmp_path / "qat.keras", lambda config: config.update(change))
    with pytest.raises(kquant.KQuantError, match=cause):
        keras.models.load_model(path)


def test_tensorflow_checkpoints_and_h5_files_restore_the_model(tmp_path):
    model = model_of((6, 6, 3), lambda x: layers.BatchNormalization()(conv()(x)))
    qmodel, x = quantized(model), samples(model, 2)
    blank = kquant.quantize_model(model, config=qmodel.simulation.config)
    saved = tf.train.Checkpoint(model=qmodel).save(str(tmp_path / "checkpoint"))
    tf.train.Checkpoint(model=blank).restore(saved)
    np.testing.assert_array_equal(blank(x), qmodel(x))
    qmodel.save(tmp_path / "model.h5")
    np.testing.assert_array_equal(keras.models.load_model(tmp_path / "model.h5")(x), qmodel(x))


def test_a_config_with_a_part_missing_is_refused():
    config = quantized(model_of((4,), layers.Dense(2))).get_config()
    del config["steps"]
    with pytest.raises(kquant.KQuantError, match="damaged: it has no 'steps'"):
        kquant.QuantizedModel.from_config(config)
