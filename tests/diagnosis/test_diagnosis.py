import itertools
import json
import re
from html.parser import HTMLParser

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from models import samples
from support import PLAIN, TINY, by_channel, conv, model_of, quantized

import kquant
from kquant.core.metrics import OutputError
from kquant.exporting.verification import Check
from kquant.runtime.loading import LoadedModel

# Each layer's own noise is then known.
CONFIG = kquant.Config(**PLAIN, **TINY, channel_scales=False)
ODD_NAME = "<img src=x onerror=alert(1)> $x^$ [red]层*"


def planted(name="fragile"):
    """One conv has huge weights on a channel that is always zero, which coarsen all the others."""

    def body(x):
        x = conv(name="stem", activation="relu")(x)
        x = conv(name="before", activation="relu")(x)
        x = layers.ReLU()(layers.BatchNormalization()(conv(name=name)(x)))
        x = layers.ReLU()(layers.Add()([x, conv(name="residual")(x)]))
        return layers.Dense(5, name="head")(layers.Flatten()(layers.MaxPooling2D()(x)))

    model = model_of((8, 8, 3), body)
    before, fragile = model.get_layer("before"), model.get_layer(name)
    before.bias.assign(np.where(np.arange(8) == 0, -100, before.bias))
    kernel = fragile.kernel.numpy()
    kernel[1, 1, 0] = 3000
    fragile.kernel.assign(kernel)
    return model


def error_against(model, data):
    expected = model(data).numpy()
    return lambda m: np.mean((m(data).numpy() - expected) ** 2) / np.mean(expected**2)


@pytest.fixture(scope="module")
def case():
    keras.utils.set_random_seed(0)
    model = planted(ODD_NAME)
    data = samples(model, 48)
    qmodel = kquant.quantize_model(model, data, config=CONFIG)
    return model, qmodel, data, kquant.compare(model, qmodel, data)


def test_the_planted_layer_ranks_first(case):
    ranking = case[3].ranking
    assert ranking[0].layer == ODD_NAME
    assert ranking[0].ops == "Conv+BatchNorm+Relu"
    assert ranking[0].noise_share > 0.95
    assert ranking[1].sensitivity > ranking[0].sensitivity + 15
    assert {row.layer for row in ranking} == {"stem", "before", ODD_NAME, "residual", "head"}


def test_figures_match_direct_measurement(case):
    model, qmodel, data, result = case
    want, got = model(data).numpy(), qmodel(data).numpy()
    assert result.samples == result.ranking_samples == 48
    assert result.sqnr == pytest.approx(OutputError().add(want, got).sqnr, abs=0.05)
    assert by_channel(want, got).min() <= result.sqnr <= by_channel(want, got).max()
    assert result.outputs[0].agreement == np.mean(want.argmax(-1) == got.argmax(-1))
    inner = [keras.Model(m.inputs[0], m.get_layer("before").output)(data) for m in (model, qmodel)]
    row = next(row for row in result.layers if row.layer == "before")
    assert row.sqnr == pytest.approx(OutputError().add(*inner).sqnr, abs=0.5)


def test_the_layers_own_noises_add_up_to_the_whole():
    def body(x):
        x = conv(activation="swish")(layers.Rescaling(1 / 127.5, -1)(x))
        x = layers.Concatenate()([conv(activation="relu")(x), conv(activation="relu")(x)])
        return layers.Dense(16, activation="softmax")(layers.Flatten()(x))

    model = model_of((8, 8, 3), body, dtype="uint8")
    data = samples(model, 64)
    result = kquant.compare(model, quantized(model, data), data)
    total = sum(10 ** (-row.sensitivity / 10) for row in result.ranking)
    assert -10 * np.log10(total) == pytest.approx(result.rounding_sqnr, abs=1)
    assert result.layers[0].sqnr > 100  # Pixels are their own qvalues.


def test_clipping_rate_counts_values_beyond_the_range():
    model = model_of((4,), layers.Dense(4))
    seen = np.float32([[0] * 4, [1] * 4])
    data = np.float32([[0.5] * 4] * 3 + [[2] * 4])
    result = kquant.compare(
        model, quantized(model, seen, **PLAIN, **TINY, channel_scales=False), data
    )
    assert result.layers[0].ops == "Input"
    assert result.layers[0].clipping_rate == 0.25


@pytest.mark.parametrize(
    "endless", [itertools.repeat, lambda x: tf.data.Dataset.from_tensor_slices(x).repeat()]
)
def test_samples_are_bounded_and_nothing_changes(case, endless):
    model, qmodel, data, _ = case
    before = qmodel.get_weights()
    result = kquant.compare(model, qmodel, endless(data[:7]), samples=20, ranking_samples=5)
    assert (result.samples, result.ranking_samples) == (20, 5)
    for old, new in zip(before, qmodel.get_weights(), strict=True):
        np.testing.assert_array_equal(old, new)


@pytest.mark.parametrize("mode", ["dynamic", "weights_only"])
def test_other_modes_and_nested_outputs(mode):
    a, b = keras.Input((6,), name="a"), keras.Input((6,), name="b")
    y = layers.Dense(4, name="dense")(layers.Concatenate()([a, b]))
    model = keras.Model({"a": a, "b": b}, {"scores": y, "label": keras.ops.argmax(y, -1)})
    data = samples(model, 32)
    result = kquant.compare(model, quantized(model, data, mode=mode), data)
    label, scores = result.outputs
    assert label.sqnr is None
    assert label.agreement == scores.agreement >= 0.9
    assert result.ranking[0].sensitivity == pytest.approx(scores.sqnr, abs=0.01)


def test_an_export_is_compared_end_to_end(case, tmp_path):
    model, qmodel, data, simulated = case
    qmodel.export(tmp_path / "int8")
    result = kquant.compare(model, kquant.load(tmp_path / "int8"), data)
    assert result.sqnr == pytest.approx(simulated.sqnr, abs=0.5)
    assert result.layers == ()
    assert "<table" in result.to_html()


@pytest.fixture(scope="module")
def masked():
    """The answer is always class 0, and the last class is masked."""
    dense = layers.Dense(3)
    model = model_of((4,), lambda x: keras.ops.where(np.arange(3) < 2, dense(x), -np.inf))
    dense.bias.assign([9, 0, 0])
    data = samples(model, 16)
    return model, quantized(model, data), data


def export_that_answers(qmodel, value=None):
    """The simulation, but with `value` as the first sample's first logit."""

    def run(inputs):
        logits = qmodel(inputs[0]).numpy()
        logits[0, 0] = logits[0, 0] if value is None else value
        return [logits]

    return LoadedModel(qmodel.interface, run)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_export_that_is_not_finite_fails_the_check_and_scores_badly(masked, value):
    model, qmodel, data = masked
    sound, broken = export_that_answers(qmodel), export_that_answers(qmodel, value)
    check = Check(qmodel.simulation, qmodel.interface, [data], integer_io=False)
    assert check.verdicts(sound)[0].agreement > 100
    with pytest.raises(kquant.KQuantError, match="NaN or infinity where the simulation is finite"):
        check.refuse_faults(check.verdicts(broken))
    good, bad = (kquant.compare(model, export, data[:4]).outputs[0] for export in (sound, broken))
    assert (good.sqnr > 30, good.agreement) == (True, 1)
    assert (bad.sqnr, bad.agreement) == (-300, 0.75)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.links = [], [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for key, value in attributes if key.endswith(("href", "src"))]

    def handle_data(self, data):
        self.texts.append((self.tags[-1] if self.tags else "", data))


def test_every_view_keeps_names_as_text(case, tmp_path):
    result = case[3]
    assert re.search(re.escape(ODD_NAME) + r" .* 1$", str(result), re.MULTILINE)
    result.save(tmp_path / "report.json")
    stored = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    assert stored["ranking"][0] == ODD_NAME
    assert stored["sqnr"] == result.sqnr
    result.save(tmp_path / "report.html")
    for html in ((tmp_path / "report.html").read_text("utf-8"), result._repr_html_()):
        page = Page(html)
        assert page.tags.count("svg") == 2
        assert not {"img", "script", "link"} & set(page.tags)
        assert all(link.startswith("#") for link in page.links)
        assert ("td", ODD_NAME) in page.texts
        assert sum(tag == "text" and text.endswith(ODD_NAME[-30:]) for tag, text in page.texts) == 2


def test_compare_refuses_bad_requests(case):
    model, qmodel, data, result = case
    other = model_of((8, 8, 3), conv())
    for arguments, message in [
        ((qmodel, model, data), "float keras.Model first"),
        ((model, model, data), "quantize-aware"),
        ((model, kquant.quantize_model(model, config=CONFIG), data), "never seen data"),
        ((other, qmodel, data), "Pass the model that was quantized"),
        ((model, qmodel, data[:0]), "empty"),
    ]:
        with pytest.raises(kquant.KQuantError, match=message):
            kquant.compare(*arguments)
    with pytest.raises(kquant.KQuantError, match=r"\.html or \.json"):
        result.save("report.txt")
    with pytest.raises(kquant.KQuantError, match="not a local path"):
        result.save("gs://bucket/report.json")


def float_kernels(qmodel):
    rows = kquant.summary(qmodel).rows
    return {row.layer for row in rows if row.multiply_accumulates and row.precision == "float"}


def test_autotune_leaves_only_the_planted_layer_in_float(case):
    model, qmodel, data, _ = case
    error = error_against(model, data)
    tuned = kquant.autotune(model, data, lambda m: -error(m), 0.002, config=CONFIG)
    assert float_kernels(tuned) == {ODD_NAME}
    assert error(tuned) <= 0.002 < error(qmodel)


def test_autotune_prefers_cheap_layers_to_a_noisier_costly_one():
    def body(x):
        costly = layers.Dense(8, name="costly")(x)
        return layers.Concatenate()([costly, layers.Dense(8, name="cheap")(x[:, :16])])

    model = model_of((256,), body)
    data = samples(model, 64)
    config = kquant.Config(
        **PLAIN, **TINY, weight_bits=3, rules=[kquant.Rule("cheap", weight_bits=4)]
    )
    qmodel, error = kquant.quantize_model(model, data, config=config), error_against(model, data)
    assert kquant.compare(model, qmodel, data).ranking[0].layer == "costly"
    budget = 0.93 * error(qmodel)
    tuned = kquant.autotune(model, data, error, budget, config=config, higher_is_better=False)
    assert float_kernels(tuned) == {"cheap"}


def test_autotune_keeps_everything_in_int8_or_says_that_nothing_will_do():
    model = model_of((8,), lambda x: layers.Dense(4)(layers.Dense(8, activation="relu")(x)))
    data = samples(model, 32)
    error = error_against(model, data)
    options = {"config": CONFIG, "higher_is_better": False}
    assert float_kernels(kquant.autotune(model, data, error, 0.01, **options)) == set()
    with pytest.raises(kquant.KQuantError, match="No model with an int8 layer stayed within 1e-09"):
        kquant.autotune(model, data, error, 1e-9, **options)
    for arguments, message in [
        ((iter(data), error, 0.1), "once for each trial"),
        ((data, "accuracy", 0.1), "must be a function"),
        ((data, error, -1), "0 or more"),
        ((data, lambda m: [1, 2], 0.1), "one number"),
    ]:
        with pytest.raises(kquant.KQuantError, match=message):
            kquant.autotune(model, *arguments, **options)


def test_compare_leaves_a_stateful_model_as_it_was():
    model = model_of((3, 4), layers.LSTM(4, stateful=True), batch_size=2)
    x = samples(model, 4)
    kquant.compare(model, quantized(model, x), x)
    assert not any(np.any(state) for state in model.layers[-1].states)
