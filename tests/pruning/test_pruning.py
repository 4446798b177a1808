"""`prune` gives a plain, narrower Keras model that is close to the original."""

import re

import keras
import models
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from support import assert_close, conv, model_of, normal, randomized, run_python
from support.random_pruning import without_dead_channels
from sweep import FAMILIES

import kquant
from kquant.cli import run as run_command
from kquant.cli.arguments import parser


def chain(width=96):
    """Its second conv has the same 16 filters six times, at other scales."""
    convs = [conv(width, activation="relu", name=name) for name in ("first", "second")]
    head = [conv(16, name="third"), layers.GlobalAveragePooling2D(), layers.Dense(5, name="head")]
    model = keras.Sequential([keras.Input((16, 16, 3)), *convs, *head])
    for layer in convs:
        kernel = layer.kernel.numpy()
        layer.kernel.assign(kernel[..., np.arange(width) % 16] * np.linspace(0.8, 1.25, width))
    return model


def widths(model, *names):
    return [model.get_layer(name).output.shape[-1] for name in names]


def test_copies_of_a_channel_are_refitted_into_its_readers(capsys):
    model, x = chain(), normal(64, 16, 16, 3)
    before = model.get_weights()
    small = kquant.prune(model, (x, np.zeros(64)), speedup=3)
    assert_close(model(unseen := normal(16, 16, 16, 3, seed=1)), small(unseen), 30)
    assert all(map(np.array_equal, before, model.get_weights()))
    assert all(width % 16 == 0 and width < 96 for width in widths(small, "first", "second"))
    printed = capsys.readouterr().out
    assert re.search(rf"second +{widths(small, 'second')[0]} +96", printed)
    assert 3 <= float(re.search(r"([\d.]+)x as fast", printed)[1]) < 4


def test_the_channels_that_matter_stay():
    model, x = (
        model_of((8, 8, 64), lambda x: conv(8)(conv(64, activation="relu")(x))),
        normal(32, 8, 8, 64),
    )
    matters = np.arange(64) % 4 == 1
    first, reader = model.layers[1:]
    first.kernel.assign(first.kernel * np.where(matters, 0.1, 1))  # The weights mislead.
    reader.kernel.assign(reader.kernel * np.where(matters, 10, 1e-3)[:, None])
    small = kquant.prune(model, x, speedup=1.5, verbose=False)
    assert small.layers[1].filters < 48
    assert_close(model(x), small(x), 40)


@pytest.mark.parametrize("size, use_bias", [(1, True), (1, False), (3, True)])
def test_constant_channels_go_before_live_ones(size, use_bias):
    norm, reader = (
        layers.BatchNormalization(name="norm"),
        layers.Conv2D(4, size, 1, "same", use_bias=use_bias),
    )
    model = keras.Sequential([keras.Input((16, 16, 3)), conv(96), norm, layers.ReLU(), reader])
    is_live = np.arange(96) % 3 == 0
    norm.gamma.assign(1.0 * is_live)
    norm.beta.assign(0.5 * ~is_live)
    x = normal(64, 16, 16, 3) / 4
    small = kquant.prune(model, x, speedup=1.3, verbose=False)
    gamma = small.get_layer("norm").gamma.numpy()
    assert np.count_nonzero(gamma) == 32 and len(gamma) < 64
    assert_close(model(x), small(x), 20)


@pytest.mark.parametrize("count, message", [(1, "too few"), (31, "too few"), (32, "on 4 held-out")])
def test_agreement_is_measured_only_on_unseen_samples(count, message, capsys):
    kquant.prune(chain(), normal(count, 16, 16, 3))
    printed = capsys.readouterr().out
    assert message in printed and ("same answers" in printed) == (count == 32)


def coupled(x):
    x = models.conv_block(x, 16)
    x = layers.Average()([x, conv(16, groups=4)(x), conv(16, groups=16)(x)])
    gate = layers.Dense(16, "sigmoid")(layers.Dense(8)(layers.GlobalAveragePooling2D()(x)))
    x = x * layers.Reshape((1, 1, 16))(gate) * conv(1, activation="sigmoid")(x)
    y = layers.DepthwiseConv2D(3, padding="same", depth_multiplier=2)(x)
    x = layers.SeparableConv2D(12, 3, depth_multiplier=2)(layers.Concatenate()([y, conv(8)(x), x]))
    x = layers.UpSampling2D(interpolation="bilinear")(layers.Conv2DTranspose(8, 3, 2)(x))
    return layers.Dense(4)(layers.Dense(16, "gelu")(layers.Flatten()(ops.reshape(x, (-1, 324, 8)))))


@pytest.mark.parametrize("build", [lambda: model_of((6, 6, 3), coupled), models.encoder])
def test_dead_channels_go_without_a_change(build, tmp_path):
    model = randomized(build())
    x = models.samples(model, 8)
    x[:, -2:] = 0
    small = without_dead_channels(model, x)
    assert small.count_params() < 0.7 * model.count_params()
    assert {layer.name for layer in small.layers} == {layer.name for layer in model.layers}
    assert_close(model(x), small(x), 80)
    small.save(tmp_path / "small.keras")
    assert_close(small(x), keras.models.load_model(tmp_path / "small.keras")(x), 100)


class Block(keras.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.supports_masking = True
        self.attention = layers.MultiHeadAttention(8, 16, name="attention")
        self.hidden, self.last = layers.Dense(512, "gelu", name="hidden"), layers.Dense(32)

    def call(self, x):
        x = x + self.attention(x, x)
        return x + self.last(self.hidden(x))


def test_blocks_become_plain_models_that_load_without_kquant(tmp_path):
    tokens = keras.Input((96,), dtype="int32", name="tokens")
    body = keras.Model(
        tokens, Block(name="block")(layers.Embedding(9, 32, mask_zero=True)(tokens)), name="body"
    )
    body.trainable = False
    body.get_layer("block").hidden.trainable = True
    model = keras.Model({"tokens": tokens}, {"logits": layers.Dense(3, name="head")(body(tokens))})
    x = {"tokens": np.random.default_rng(0).integers(0, 9, (32, 96))}
    small = kquant.prune(model, x, speedup=2, verbose=False)
    block = small.get_layer("body").get_layer("block")
    assert block.get_layer("attention").num_heads < 8 and block.get_layer("hidden").units < 512
    assert block.get_layer("hidden").trainable and not block.get_layer("attention").trainable
    assert len(small.trainable_weights) == len(model.trainable_weights)
    assert_close(model(x), small(x), 10)
    small.save(tmp_path / "small.keras")
    np.savez(tmp_path / "x.npz", x=x["tokens"], y=small(x)["logits"])
    script = """
import sys, keras, numpy as np
model, data = keras.models.load_model(sys.argv[1]), np.load(sys.argv[2])
np.testing.assert_allclose(model({"tokens": data["x"]})["logits"], data["y"], atol=1e-6)
print("kquant" in sys.modules)
"""
    assert run_python(script, tmp_path / "small.keras", tmp_path / "x.npz").strip() == "False"


def test_shared_protected_and_unknown_layers_keep_their_channels():
    def body(x):
        shared = conv(48, name="shared")
        x = shared(shared(conv(48, name="before_shared")(x)))
        x = layers.Lambda(lambda x: tf.cumsum(x, -1))(conv(48, name="before_unknown")(x))
        x = layers.Dropout(0.1, (1, 1, 1, 128))(conv(128, name="before_sized")(x))
        x = layers.Lambda(tf.nn.relu, output_shape=(16, 16, 96))(conv(96, name="sized")(x))
        x = conv(48, name="protected")(conv(48, name="before_protected")(x))
        return conv(48, name="output")(layers.ReLU(name="relu")(conv(512, name="free")(x)))

    model = model_of((16, 16, 3), body)
    rules = [kquant.Rule("protected")]
    small = kquant.prune(model, normal(8, 16, 16, 3), speedup=1.5, rules=rules, verbose=False)
    kept = ["shared", "before_shared", "before_unknown", "before_protected", "protected", "sized"]
    kept.append("before_sized")
    assert widths(small, *kept, "output") == widths(model, *kept, "output")
    assert widths(small, "free") == widths(small, "relu") < [512]
    assert np.array_equal(*(each.get_layer("protected").kernel for each in (model, small)))
    small.compile("sgd", "mse")
    assert np.isfinite(small.train_on_batch(normal(2, 16, 16, 3), normal(2, 16, 16, 48)))


def test_a_block_that_fixes_training_stays_whole():
    class Pinned(keras.Layer):
        def __init__(self):
            super().__init__(name="pinned")
            self.body = keras.Sequential([conv(128), layers.BatchNormalization(), conv(128)])

        def call(self, x):
            return self.body(x, training=False)

    with pytest.raises(kquant.KQuantError, match=r"'pinned' is kept whole.*`training`"):
        kquant.prune(model_of((16, 16, 3), Pinned()), normal(8, 16, 16, 3))


def test_errors_name_the_remedy():
    model, x = chain(), normal(8, 16, 16, 3)
    with pytest.raises(kquant.KQuantError, match=r"at most [\d.]+x") as refusal:
        kquant.prune(model, x, speedup=100)
    most = float(re.search(r"at most ([\d.]+)x", str(refusal.value))[1])
    assert widths(kquant.prune(model, x, speedup=most, verbose=False), "second") == [16]
    for arguments, message in [
        ({"speedup": 0.5}, "from 1 up"),
        ({"rules": [kquant.Rule("absent")]}, "matches no layer"),
        ({"data": x[:0]}, "empty"),
        ({"data": x * np.nan}, "NaN"),
        ({"model": kquant.quantize_model(model)}, "already quantized"),
    ]:
        with pytest.raises(kquant.KQuantError, match=message):
            kquant.prune(**{"model": model, "data": x, **arguments})


def test_the_command_line_prunes_and_distils(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (model := chain()).save("model.keras")
    np.save("x.npy", x := normal(64, 16, 16, 3))
    command = [
        "convert",
        "model.keras",
        "--calibration",
        "x.npy",
        "-o",
        "int8.onnx",
        "--prune",
        "2",
    ]
    assert run_command(parser().parse_args([*command, "--verbose"])) == 0
    assert (tmp_path / "int8.onnx").stat().st_size < 0.6 * model.count_params()
    assert_close(model(x), kquant.load("int8.onnx")(x), 25)


@pytest.mark.sweep
@pytest.mark.parametrize("name", FAMILIES)
def test_each_application_prunes_trains_and_exports(name, tmp_path):
    model = models.application(name, 96)
    x = models.samples(model, 8)
    small = kquant.prune(model, x, speedup=1.3, verbose=False)
    assert small.count_params() < model.count_params()
    qmodel = kquant.quantize_model(small)
    qmodel.compile(keras.optimizers.SGD(1e-6), teacher=model, run_eagerly=True)
    assert np.isfinite(qmodel.train_on_batch(x))
    assert qmodel.export(tmp_path / "int8.pb").int8_share > 0.9
