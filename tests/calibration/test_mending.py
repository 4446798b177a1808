"""Mixed scales, masks and outputs: what one 8-bit scale would ruin comes out right."""

import warnings

import keras
import numpy as np
import pytest
from keras import layers, ops
from support import (
    FORMATS,
    assert_close,
    assert_right_everywhere,
    by_channel,
    conv,
    exported,
    model_of,
    normal,
    quantized,
    run_python,
)

import kquant
from kquant.calibration import search
from kquant.exporting.summary import REVISED

SCALES = np.float32([1000, 10, 1])
TARGETS = ("onednn", "onnx", "litert")


def hidden(x):
    return layers.Dense(128, "relu")(x)


def denormalized(x):
    return layers.Normalization(mean=[-600, 2, 0], variance=SCALES**2, invert=True)(x)


OUTPUTS = {
    "scaled columns": ((64,), lambda x: layers.Dense(3)(hidden(x)) * SCALES),
    "Normalization": ((64,), lambda x: denormalized(layers.Dense(3)(hidden(x)))),
    "boxes and scores": (
        (8, 8, 4),
        lambda x: conv(5)(conv(32, activation="relu")(x)) * np.float32([640] * 4 + [1]),
    ),
    "huge bias": ((64,), lambda x: layers.Dense(64)(hidden(x)) + np.float32([-1e4] * 3 + [0] * 61)),
}


@pytest.mark.parametrize("target", ["onednn", "litert"])
@pytest.mark.parametrize("case", OUTPUTS)
def test_each_output_column_keeps_its_own_precision(case, target, tmp_path):
    model = model_of(*OUTPUTS[case])
    assert_right_everywhere(model, normal(128, *OUTPUTS[case][0]), tmp_path, target=target)


ENDINGS = {
    "conv": lambda x: conv()(x),
    "relu": lambda x: conv(activation="relu")(x),
    "residual": lambda x: layers.ReLU()(conv()(x) + x),
    "also read in int8": lambda x: [y := conv(activation="relu")(x), conv()(y)],
    "upsampled": lambda x: layers.UpSampling2D()(layers.MaxPooling2D()(conv()(x))),
    "joined": lambda x: layers.Concatenate()([conv()(x), conv(activation="sigmoid")(x)]),
    "depthwise": lambda x: layers.DepthwiseConv2D(3)(x),
    "transposed": lambda x: layers.Conv2DTranspose(2, 3, 2)(x),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_outputs_are_neither_rounded_nor_clipped(ending, tmp_path):
    model = model_of((12, 12, 8), ENDINGS[ending])
    noise = np.clip(normal(32, 12, 12, 8), -2, 2)
    x = np.sign(normal(32, 12, 12, 8, seed=1)) * np.float32(2)  # Same range, and louder results.
    for run in exported(quantized(model, noise), tmp_path):
        want, got = (keras.tree.flatten(each(x))[0] for each in (model, run))
        assert_close(want, got, 35)
        assert len(np.unique(got[..., 0])) > 256


def test_a_rare_event_is_still_found_after_calibrating_on_negatives(tmp_path):
    def body(x):
        return conv(1, activation="sigmoid")(conv(16, activation="relu")(x))

    generator, model = np.random.default_rng(0), model_of((12, 12, 1), body)
    x, defects = generator.random((512, 12, 12, 1), "float32"), np.zeros((512, 12, 12, 1))
    for image, (row, column) in enumerate(generator.integers(1, 11, (256, 2))):
        x[image, row - 1 : row + 2, column - 1 : column + 2, 0] = np.eye(3)[::-1] + np.eye(3) > 0
        defects[image, row, column] = 1
    model.compile(keras.optimizers.Adam(0.03), "binary_crossentropy")
    model.fit(x, defects, epochs=60, verbose=0)
    assert (
        model.predict(x, verbose=0)[defects > 0].min()
        > 0.5
        > model.predict(x[256:356], verbose=0).max()
    )
    # Negatives score about 0.01 at most. A few positives still pass a hidden layer's range.
    for run in exported(quantized(model, x[256:356]), tmp_path):
        assert np.mean(run(x)[defects > 0] > 0.5) > 0.9


def by_variable():
    model = model_of((96, 3), lambda x: layers.Dense(24, use_bias=False)(layers.Permute((2, 1))(x)))
    return model, normal(64, 96, 3) * np.float32([1000, 10, 0.5])


def test_variables_of_unlike_scales_that_share_a_dense_layer(tmp_path):
    qmodel = assert_right_everywhere(*by_variable(), tmp_path, axis=1)
    assert REVISED in kquant.summary(qmodel).float_layers.values()


@pytest.mark.parametrize("has_ids", [False, True], ids=["row id", "embedded ids"])
def test_columns_that_are_sliced_off_cost_the_others_nothing(has_ids, tmp_path):
    def body(x):
        features = x[:, 1:]
        if has_ids:
            ids = layers.Embedding(1000, 8)(ops.cast(x[:, 0], "int32"))
            features = layers.Concatenate()([features, ids])
        return layers.Dense(4)(hidden(features))

    x = normal(128, 65)
    x[:, 0] = np.arange(128) * 7
    qmodel = assert_right_everywhere(model_of((65,), body), x, tmp_path)
    assert REVISED not in kquant.summary(qmodel).float_layers.values()


def log_mel():
    bank = layers.Dense(16, use_bias=False, name="bank")
    model = model_of((20, 64), lambda x: layers.Dense(32, name="head")(ops.log(bank(x) + 1e-6)))
    bank.kernel.assign(np.maximum(1 - np.abs(np.arange(64)[:, None] / 4 - np.arange(16)), 0))
    return model, np.exp(3 * normal(64, 20, 1) + normal(64, 20, 64, seed=1))


def test_a_filter_bank_before_a_logarithm_stays_float_by_itself(tmp_path):
    summary = kquant.summary(assert_right_everywhere(*log_mel(), tmp_path, 22))
    assert summary.float_layers["bank"] == REVISED and "head" not in summary.float_layers


def test_a_table_with_unlike_columns_is_mended(tmp_path):
    table = layers.Embedding(50, 3)
    model = model_of((4,), table, dtype="int32")
    table.embeddings.assign(normal(50, 3) * SCALES)
    assert_right_everywhere(model, np.random.default_rng(0).integers(0, 50, (32, 4)), tmp_path)


@pytest.mark.parametrize("case", [by_variable, log_mel])
def test_without_mending_the_export_is_refused_or_warned_of(case, monkeypatch, tmp_path):
    monkeypatch.setattr(search, "mend", lambda *_: False)
    caught = pytest.raises((kquant.KQuantError, UserWarning), match=r"float model|collapsed")
    with caught, warnings.catch_warnings(action="error", category=UserWarning):
        quantized(*case()).export(tmp_path / "int8.pb")


def masked(then):
    x, mask = keras.Input((6, 32), name="x"), keras.Input((6, 1), name="mask")
    model = keras.Model([x, mask], then(layers.Dense(16)(x) + (1 - mask) * -1e9))
    lengths = np.arange(64)[:, None, None] % 5 + 2
    return model, [normal(64, 6, 32), (np.arange(6)[:, None] < lengths).astype("float32")]


MASKED = {
    "alone": lambda y: y,
    "softmax": lambda y: layers.Dense(16)(layers.Softmax(1)(y)),
    "max pool": lambda y: layers.Dense(16)(layers.MaxPooling1D(6)(y)),
    "global max": lambda y: layers.Dense(16)(layers.GlobalMaxPooling1D()(y)),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", MASKED)
def test_an_additive_mask_spares_the_live_entries(case, target, tmp_path):
    formats = FORMATS if target == "onednn" else [FORMATS[TARGETS.index(target)]]
    assert_right_everywhere(*masked(MASKED[case]), tmp_path, 28, formats, target=target)


def test_a_mask_is_found_in_training_too(tmp_path):
    model, x = masked(MASKED["max pool"])
    qmodel = kquant.quantize_model(model)
    qmodel.compile(keras.optimizers.SGD(1e-6), teacher=model)
    qmodel.fit(x, verbose=0)
    for run in exported(qmodel, tmp_path, FORMATS[:1]):
        assert by_channel(model(x), run(x)).min() > 25


@pytest.mark.parametrize("fill", [-np.inf, -1e9])
def test_padding_that_never_wins_a_max_pool(fill, tmp_path):
    def body(x):
        x = ops.pad(conv()(x), [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=fill)
        return conv()(layers.MaxPooling2D(3, 2)(x))

    qmodel = assert_right_everywhere(model_of((8, 8, 4), body), normal(32, 8, 8, 4), tmp_path, 25)
    assert kquant.summary(qmodel).int8_share == 1, kquant.summary(qmodel)


def test_a_model_that_imputes_nan_takes_it(tmp_path):
    model = model_of((64,), lambda x: layers.Dense(4)(hidden(ops.where(ops.isnan(x), 0.0, x))))
    x = normal(128, 64)
    x[::3, ::5] = np.nan
    assert_right_everywhere(model, x, tmp_path)


@pytest.mark.parametrize("mode", ["static", "dynamic"])
def test_a_nan_that_the_model_reads_shows_in_its_sample_alone(mode, tmp_path):
    model = model_of((65,), lambda x: layers.Dense(4)(hidden(x[:, 1:])))
    clean, x = normal(32, 65), normal(32, 65)
    x[0, 0] = x[1, 1] = np.nan
    for run in exported(quantized(model, clean, mode=mode), tmp_path):
        assert np.isnan(run(x)[1]).all()
        np.testing.assert_allclose(np.delete(run(x), 1, 0), np.delete(run(clean), 1, 0), 1e-4, 1e-5)


WIDE = """
import keras, kquant, numpy
layers = [keras.layers.Conv2D(32, 3, activation="relu"), keras.layers.Flatten()]
model = keras.Sequential([keras.Input((128, 128, 3)), *layers, keras.layers.Dense(10)])
qmodel = kquant.quantize_model(model, numpy.random.rand(64, 128, 128, 3))
# Not `getrusage`, which starts from the parent's peak.
(peak,) = (line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(kquant.summary(qmodel).int8_share, int(peak) / 2**20)
"""


def test_a_very_wide_layer_calibrates_in_modest_memory():
    share, gigabytes = map(float, run_python(WIDE).split())
    assert share == 1 and gigabytes < 2, gigabytes


@pytest.mark.parametrize("bank", [layers.Dense(24, use_bias=False), conv(8, use_bias=False)])
def test_a_filter_bank_gives_its_square_root_no_negative_sum(bank, tmp_path):
    model, x = model_of((4, 8, 32), lambda x: keras.ops.sqrt(bank(x))), abs(normal(32, 4, 8, 32))
    bank.kernel.assign(np.maximum(bank.kernel, 0))
    qmodel = quantized(model, x)
    assert kquant.summary(qmodel).int8_share == 1
    for run in exported(qmodel, tmp_path):
        assert not run(0 * x).any()
        assert np.isfinite(run(x * (np.arange(32) == 5))).all()


@pytest.mark.parametrize("term", [lambda mask: (mask - 1) * 1e9, lambda mask: ops.log(mask)])
def test_a_mask_that_calibration_never_saw_at_work_still_holds(term, tmp_path):
    x, mask = keras.Input((12, 3)), keras.Input((12, 1))
    features = layers.Conv1D(32, 1, activation="relu")(x)
    weights = ops.softmax(layers.Conv1D(1, 1)(features) + term(mask), 1)
    model = keras.Model([x, mask], layers.Dense(2)(ops.sum(weights * features, 1)))
    x, full = normal(64, 12, 3), np.ones((64, 12, 1), "float32")
    padded = [x, full * (np.arange(12) < 8)[:, None]]
    for run in exported(quantized(model, [x, full]), tmp_path):
        assert by_channel(model(padded), run(padded)).min() > 20


def test_a_blank_input_stays_blank_without_biases(tmp_path):
    body = [conv(use_bias=False, activation="relu"), layers.GlobalAveragePooling2D()]
    body += [layers.Dense(8, use_bias=False), layers.UnitNormalization()]
    model, x = keras.Sequential([keras.Input((8, 8, 2)), *body]), abs(normal(32, 8, 8, 2))
    for run in exported(quantized(model, x), tmp_path):
        assert not run(0 * x).any()
