"""The trace computes what the user's model does: guards, spatial Lambdas and randomness stay."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from support import (
    FORMATS,
    assert_close,
    assert_right_everywhere,
    conv,
    exported,
    model_of,
    normal,
    quantized,
)

import kquant
from kquant.backend.keras_internals import set_keras_mask
from kquant.tracing import activations, recognize, weightless

IMAGES = normal(32, 8, 8, 4)


def rolled(x):
    return conv()(layers.ReLU()(layers.Lambda(lambda x: tf.roll(x, 3, 1))(conv()(x))))


def gated_by_its_mean(x):
    return conv()(
        layers.Lambda(lambda x: x * tf.sigmoid(tf.reduce_mean(x, (1, 2), True)))(conv()(x))
    )


def centred_on_the_batch(x):
    return conv()(
        layers.Activation(lambda x: tf.nn.relu(x - tf.reduce_mean(x - x[:1], 0)))(conv()(x))
    )


SPATIAL = [rolled, gated_by_its_mean, centred_on_the_batch]


@pytest.mark.parametrize("body", SPATIAL)
def test_a_function_that_mixes_positions_is_no_activation(body, tmp_path):
    model = model_of((8, 8, 4), body)
    formats = FORMATS[:2] if body is rolled else FORMATS  # LiteRT has no roll, and says so.
    assert (
        kquant.summary(assert_right_everywhere(model, IMAGES, tmp_path, 28, formats)).int8_share
        == 1
    )


def masked_mean(x):
    mask = ops.cast(x[..., :1] > 0, "float32")
    return ops.sum(layers.Dense(8)(x) * mask, 1) / ops.maximum(ops.sum(mask, 1), 1e-9)


def generalized_mean(x):
    return ops.power(ops.mean(ops.power(ops.maximum(layers.Dense(8)(x), 1e-6), 3), 1), -1 / 3)


GUARDS = [
    masked_mean,
    generalized_mean,
    lambda x: ops.log(ops.maximum(layers.Dense(8)(x), 1e-6)),
    lambda x: ops.log(ops.sigmoid(layers.Dense(8)(x) - 200) + 1e-7),
    lambda x: ops.log(ops.clip(layers.Dense(8)(x), 1e-12, 6)),
]


@pytest.mark.parametrize("mode", ["static", "float"])
@pytest.mark.parametrize("body", GUARDS, ids=["mean", "GeM", "log", "sigmoid", "clip"])
def test_a_guard_is_kept(body, mode, tmp_path):
    model, x = model_of((3, 8), body), normal(32, 3, 8)
    x[0] = 0
    qmodel = quantized(model, x, mode=mode)
    for run in (qmodel, *exported(qmodel, tmp_path, FORMATS if mode == "static" else FORMATS[:1])):
        assert np.isfinite(run(x)).all()
        np.testing.assert_allclose(run(x)[0], model(x)[0], rtol=0.1, atol=0.05)


def is_reported_as_disproven(qmodel):
    return any("does not compute" in why for why in kquant.summary(qmodel).float_layers.values())


@pytest.mark.parametrize("body", SPATIAL[:2])
def test_the_proof_catches_a_probe_that_sees_only_one_row(body, monkeypatch):
    def flat(self, graph, node, call, inputs):
        return self.run_flat(graph.tensors[node.output].shape, call, inputs)

    monkeypatch.setattr(activations.Probe, "run", flat)
    model = model_of((8, 8, 4), body)
    qmodel = quantized(model, IMAGES)
    assert_close(model(IMAGES), qmodel(IMAGES), 28)
    assert kquant.summary(qmodel).int8_share == 1


@pytest.mark.parametrize("body", GUARDS[:4], ids=["mean", "GeM", "log", "sigmoid"])
def test_the_proof_catches_a_probe_that_overlooks_guards(body, monkeypatch):
    monkeypatch.setattr(activations.Probe, "is_same", lambda _, a, b: np.allclose(a, b, 1e-5, 1e-5))
    model, x = model_of((3, 8), body), np.zeros((1, 3, 8), "float32")
    assert_close(model(x), kquant.quantize_model(model, config=kquant.Config(mode="float"))(x), 60)


def test_the_proof_catches_a_layer_that_is_recognized_wrongly(monkeypatch):
    monkeypatch.setitem(weightless._POOLS, "MaxPooling2D", "average")
    model = model_of((8, 8, 4), lambda x: conv()(layers.MaxPooling2D(name="pool")(conv()(x))))
    qmodel = quantized(model, IMAGES)
    assert list(kquant.summary(qmodel).float_layers) == ["pool"]
    assert_close(model(IMAGES), qmodel(IMAGES), 28)


def test_the_check_catches_dropout_that_is_taken_to_be_off(monkeypatch, tmp_path):
    monkeypatch.setattr(recognize, "always_trains", lambda call: False)
    model = model_of((8, 8, 4), lambda x: conv()(layers.Dropout(0.3)(x, training=True)))
    with pytest.raises(kquant.KQuantError, match="does not match"):
        quantized(model, IMAGES).export(tmp_path / "int8.pb")


@pytest.mark.parametrize("when", ["calibrate", "fit"])
def test_what_only_the_data_shows_is_caught_at_calibration(when):
    marker = layers.Lambda(lambda x: tf.where(tf.equal(x, 1234.5), -7.0, tf.nn.relu(x)))
    model = model_of((8,), lambda x: layers.Dense(4)(marker(x)))
    x = normal(32, 8)
    x[::2, 0] = 1234.5
    qmodel = kquant.quantize_model(model)
    if when == "fit":
        qmodel.compile(keras.optimizers.SGD(1e-6), teacher=model)
        qmodel.fit(x, callbacks=[kquant.callbacks.Calibration(x)], verbose=0)
    else:
        kquant.calibrate(qmodel, x)
    assert_close(model(x), qmodel(x), 30)


def test_augmentation_stays_off_and_a_healthy_model_keeps_its_trace():
    augment = keras.Sequential([layers.RandomFlip(), layers.RandomContrast(0.5)])
    model = model_of((8, 8, 3), lambda x: conv()(layers.Dropout(0.5)(augment(x))))
    x = np.abs(normal(32, 8, 8, 3))
    qmodel = quantized(model, x)
    assert_close(model.predict(x, verbose=0), qmodel(x), 30)
    assert not is_reported_as_disproven(qmodel)


class AlwaysDrops(layers.Dropout):
    def call(self, x):
        return super().call(x, training=True)


class Sampling(layers.Layer):
    def __init__(self, is_seeded):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(1) if is_seeded else None

    def call(self, x):
        return x + (
            keras.random.normal(ops.shape(x), seed=self.seeds)
            if self.seeds
            else tf.random.normal(tf.shape(x))
        )


class CallsInTraining(layers.Layer):
    def __init__(self):
        super().__init__()
        self.dense, self.dropout = layers.Dense(64), layers.Dropout(0.3)

    def call(self, x):
        return self.dropout(self.dense(x), training=True)


RANDOM = {
    "pinned": lambda x: layers.Dropout(0.3)(x, training=True),
    "subclass": lambda x: AlwaysDrops(0.3)(x),
    "in a block": lambda x: CallsInTraining()(x),
    "seeded": lambda x: Sampling(True)(x),
    "unseeded": lambda x: Sampling(False)(x),
}


@pytest.mark.parametrize("kind", RANDOM)
def test_a_random_layer_draws_anew_on_each_call(kind, tmp_path):
    model = model_of((64,), lambda x: layers.Dense(64)(RANDOM[kind](layers.Dense(64)(x))))
    x = normal(64, 64)
    qmodel, spread = quantized(model, x), np.std(model(x) - model(x))
    assert kquant.summary(qmodel).int8_share == 1
    for run in (
        qmodel,
        *exported(qmodel, tmp_path, FORMATS if kind == "unseeded" else FORMATS[:1]),
    ):
        assert np.std(run(x) - run(x)) == pytest.approx(spread, rel=0.15)
    for name in (*FORMATS[1:], "int8.pb") if kind != "unseeded" else ():
        with pytest.raises(kquant.KQuantError, match="draws random numbers"):
            qmodel.export(tmp_path / name)


def test_batch_norm_that_always_trains_follows_the_model(tmp_path):
    model = model_of(
        (8, 8, 4), lambda x: conv()(layers.BatchNormalization()(conv()(x), training=True))
    )
    assert_right_everywhere(model, IMAGES * 5 + 3, tmp_path, 25)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_gives_the_graph_of_float32(policy, tmp_path):
    def body(x):
        x = layers.ReLU()(layers.BatchNormalization()(conv()(x)))
        x = layers.Activation("swish")(conv()(x))
        x = layers.Reshape((-1, 8))(layers.LayerNormalization()(conv(activation="relu6")(x)))
        return layers.Dense(4, "softmax")(x + layers.MultiHeadAttention(2, 4)(x, x))

    plain = model_of((8, 8, 4), body)
    keras.config.set_dtype_policy(policy)
    try:
        mixed = model_of((8, 8, 4), body)
    finally:
        keras.config.set_dtype_policy("float32")
    mixed.set_weights(plain.get_weights())
    qmodels = [quantized(model, IMAGES) for model in (plain, mixed)]
    rows = [[(r.op, r.precision) for r in kquant.summary(q).rows] for q in qmodels]
    assert rows[0] == rows[1]
    for run in exported(qmodels[1], tmp_path):
        assert_close(plain(IMAGES), run(IMAGES), 30)


def test_a_list_of_one_output_comes_as_the_model_gives_it(tmp_path):
    model = model_of((8,), lambda x: [layers.Dense(4)(x)])
    for run in exported(quantized(model), tmp_path):
        assert run(normal(2, 8)).shape == model(normal(2, 8)).shape


class MarksItsResult(layers.Layer):
    """Makes a mask that no symbolic call can see."""

    def call(self, x):
        y = tf.identity(x)
        set_keras_mask(y, tf.reduce_any(x != 0, -1))
        return y


@pytest.mark.parametrize("is_traced", [True, False])
def test_a_mask_that_is_made_in_call_reaches_every_export(is_traced, tmp_path):
    def body(tokens):
        if is_traced:
            x = layers.ReversibleEmbedding(50, 16, mask_zero=True)(tokens)
        else:
            x = MarksItsResult()(keras.ops.one_hot(tokens - 1, 50))
        return layers.Dense(3)(layers.GlobalAveragePooling1D()(layers.Dense(16, "relu")(x)))

    model = model_of((10,), body, dtype="int32")
    tokens = np.random.default_rng(0).integers(1, 50, (64, 10))
    tokens *= np.arange(10) <= np.arange(64)[:, None] % 10
    qmodel = assert_right_everywhere(model, tokens, tmp_path, 25)
    assert (kquant.summary(qmodel).int8_share > 0.5) == is_traced
