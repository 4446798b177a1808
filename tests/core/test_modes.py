"""Config, rules and the modes."""

import keras
import numpy as np
import pytest
from keras import layers
from models import encoder, samples
from support import assert_close, conv, count, integer_graph, kernel_counts, model_of, quantized

import kquant
from kquant import Config, KQuantError, Rule
from kquant.layers import Annotate


@pytest.fixture
def model():
    def body(x):
        x = layers.ReLU()(layers.BatchNormalization()(conv(16, name="first")(x)))
        x = layers.DepthwiseConv2D(3, activation="relu", name="depthwise")(x)
        return layers.Dense(1024, name="head")(layers.Flatten()(conv(32, name="second")(x)))

    return model_of((8, 8, 4), body)


def precisions(qmodel):
    return {row.layer: row.precision for row in kquant.summary(qmodel).rows}


def test_dynamic_mode_needs_no_data_and_follows_any_scale(model, tmp_path):
    qmodel = kquant.quantize_model(model, config=Config(mode="dynamic"))
    assert qmodel.export(tmp_path).calibrated
    assert count(kernel_counts(tmp_path), "BiasAdd") == 4
    run = kquant.load(tmp_path)
    for scale in (0.01, 1, 1000):
        x = samples(model, 4) * scale
        assert_close(model(x), run(x), 28)
        assert_close(qmodel(x), run(x), 45)
    np.testing.assert_allclose(run(x)[:1], run(x[:1]), rtol=1e-5, atol=1e-3)


def test_weights_only_shrinks_the_file(model, tmp_path):
    qmodel = kquant.quantize_model(model, config=Config(mode="weights_only"))
    report = qmodel.export(tmp_path)
    assert report.size <= 0.3 * report.float_size
    x = samples(model, 4)
    assert_close(model(x), kquant.load(tmp_path)(x), 35)
    assert_close(qmodel(x), kquant.load(tmp_path)(x), 90)


def test_check_allows_for_ties_in_a_deep_dynamic_model(tmp_path):
    def body(x):
        for _ in range(24):
            x = layers.LayerNormalization()(layers.Dense(128, "relu")(x))
        return x

    qmodel = kquant.quantize_model(model_of((32, 128), body), config=Config(mode="dynamic"))
    assert qmodel.export(tmp_path).agreement_sqnr > 5


@pytest.mark.parametrize("mode", ["dynamic", "weights_only"])
def test_modes_on_a_transformer(mode, tmp_path):
    model = encoder()
    kquant.quantize_model(model, config=Config(mode=mode)).export(tmp_path)
    x = samples(model, 4)
    assert_close(model(x), kquant.load(tmp_path)(x), 25)


def test_default_range_is_marked_as_not_calibrated(model, tmp_path):
    qmodel = kquant.quantize_model(model, config=Config(default_range=(-6, 6)))
    with pytest.warns(UserWarning, match="Not calibrated"):
        report = qmodel.export(tmp_path)
    assert not report.calibrated
    assert "Not calibrated" in str(report)
    kquant.calibrate(qmodel, samples(model, 8))
    assert qmodel.export(tmp_path).calibrated


def test_first_matching_rule_wins(model):
    rules = [
        Rule("sec*", mode="dynamic"),
        Rule(layers.Conv2D, mode="float"),
        Rule("head", weight_bits=3),
    ]
    qmodel = quantized(model, rules=rules)
    expected = {"first": "float", "depthwise": "int8", "second": "int8, dynamic", "head": "int8"}
    assert expected.items() <= precisions(qmodel).items()
    (head,) = (node for node in integer_graph(qmodel).nodes if node.name == "head")
    assert np.abs(head.op.weights).max() == 3


def test_rule_on_a_block_covers_its_layers():
    block = keras.Sequential([conv(name="inner")], name="block")
    model = model_of((8, 8, 4), lambda x: conv(name="outer")(block(x)))
    qmodel = quantized(model, rules=[Rule("block", mode="float")])
    assert precisions(qmodel) == {"block/inner": "float", "outer": "int8"}


def test_annotation_comes_before_rules_and_survives_saving(tmp_path):
    model = model_of(
        (8,),
        lambda x: layers.Dense(2, name="b")(Annotate(layers.Dense(4, name="a"), mode="float")(x)),
    )
    model.save(tmp_path / "float.keras")
    loaded = keras.models.load_model(tmp_path / "float.keras")
    x = samples(model, 4)
    np.testing.assert_array_equal(loaded(x), model(x))
    assert precisions(quantized(loaded, rules=[Rule("*", mode="static")])) == {
        "a": "float",
        "b": "int8",
    }


def test_rule_that_matches_nothing_is_an_error(model):
    with pytest.raises(KQuantError, match="'frist' matches no layer"):
        kquant.quantize_model(model, config=Config(rules=[Rule("frist", mode="float")]))


@pytest.mark.parametrize(
    "options",
    [
        {"target": "gpu"},
        {"mode": "int4"},
        {"weight_bits": 9},
        {"calibrator": "best"},
        {"rules": ["conv"]},
        {"default_range": (6, -6)},
        {"default_range": 6},
    ],
)
def test_bad_option_is_named(options):
    with pytest.raises(KQuantError, match=next(iter(options))):
        Config(**options)


def test_summary_prints_names_as_text():
    model = model_of((8,), layers.Dense(2, name="[bold]x\x1b[2J"))
    assert "[bold]x\\x1b[2J" in str(kquant.summary(quantized(model)))
