"""What users of Keras's own `export` expect."""

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from keras import layers
from support import FORMATS, assert_close, conv, model_of, normal, quantized
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import kquant
from kquant.runtime.session import CONV

X = normal(32, 12, 12, 3)


@pytest.fixture(scope="module")
def case():
    def body(x):
        x = conv(activation="swish")(conv(strides=2, activation="relu")(x))
        return layers.Dense(3)(layers.GlobalMaxPooling2D()(x))

    model = model_of((None, None, 3), body)
    return model, quantized(model, X)


def test_verbose_prints_the_report(case, tmp_path, capsys):
    case[1].export(tmp_path / "int8.pb", verbose=False)
    assert not capsys.readouterr().out
    report = case[1].export(tmp_path / "int8.pb", verbose=True)
    assert capsys.readouterr().out == f"{report}\n"


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    "spec",
    [
        tf.TensorSpec((1, 12, 12, 3), name="image"),
        keras.InputSpec(shape=(None, 9, 11, 3), name="image"),
    ],
    ids=["the samples' size", "another size"],
)
def test_an_input_signature_fixes_sizes_and_names(case, name, spec, tmp_path):
    model, qmodel = case
    report = qmodel.export(tmp_path / name, input_signature=[spec])
    assert (report.sqnr is not None) == (spec.shape[1] == 12)
    run, x = kquant.load(tmp_path / name), X[:1, : spec.shape[1], : spec.shape[2]]
    (given,), (result,) = run.interface.inputs, run.interface.outputs
    assert (given.name, given.shape, result.shape) == (
        "image",
        tuple(spec.shape),
        (spec.shape[0], 3),
    )
    assert_close(model(x), run(x), 25)
    if name.endswith(".onnx"):
        (stored,) = onnx.load(tmp_path / name).graph.input
        assert [n.dim_value or None for n in stored.type.tensor_type.shape.dim] == list(spec.shape)


@pytest.mark.parametrize(
    "signature",
    [[], [(1, 12, 12, 3)], [tf.TensorSpec((1, 12, 12, 4))], [tf.TensorSpec((1, 8, 8, 3), "uint8")]],
)
def test_a_signature_that_does_not_fit_is_refused(case, signature, tmp_path):
    with pytest.raises(kquant.KQuantError, match="input_signature"):
        case[1].export(tmp_path / "int8", input_signature=signature)


@pytest.mark.parametrize("name", ["model.xml", "model.PT", "model.mlpackage", "model.pbtxt"])
def test_a_suffix_of_another_format_is_refused(case, name, tmp_path):
    with pytest.raises(kquant.KQuantError, match="does not write"):
        case[1].export(tmp_path / name)
    assert not any(tmp_path.iterdir())


def test_keras_quantize_is_refused_and_changes_nothing(case):
    before = case[1](X)
    with pytest.raises(kquant.KQuantError, match="already quantized"):
        case[1].quantize("int8")
    np.testing.assert_array_equal(case[1](X), before)


def as_a_model(inner, path):
    pixels = keras.Input((12, 12, 3))
    keras.Model(pixels, layers.Softmax()(inner(pixels / 2))).export(path, verbose=False)


def as_an_archive(inner, path):
    archive = keras.export.ExportArchive()
    archive.track(inner)
    spec = tf.TensorSpec((None, 12, 12, 3))
    archive.add_endpoint("serve", lambda pixels: tf.nn.softmax(inner(pixels / 2)), [spec])
    archive.write_out(path, verbose=False)


@pytest.mark.parametrize("wrap", [as_a_model, as_an_archive])
def test_processing_goes_around_the_export_and_not_the_simulation(case, wrap, tmp_path):
    model, qmodel = case
    with pytest.raises(kquant.KQuantError, match="TFSMLayer"):
        wrap(qmodel, str(tmp_path / "float"))
    qmodel.export(tmp_path / "int8")
    wrap(layers.TFSMLayer(str(tmp_path / "int8")), str(tmp_path / "served"))
    served = tf.saved_model.load(str(tmp_path / "served"))
    assert_close(tf.nn.softmax(model(X)), served.serve(2 * X), 30)
    stored = SavedModel.FromString((tmp_path / "served/saved_model.pb").read_bytes())
    functions = stored.meta_graphs[0].graph_def.library.function
    used = {node.op for function in functions for node in function.node_def}
    assert CONV in used and "Conv2D" not in used


@pytest.mark.parametrize("name", FORMATS)
def test_an_input_signature_on_a_sequence_model(name, tmp_path):
    def body(x):
        x = layers.MaxPooling1D()(layers.Conv1D(8, 3, padding="causal", activation="relu")(x))
        x = layers.AveragePooling1D(2)(layers.Conv1DTranspose(8, 3, 2)(layers.ZeroPadding1D()(x)))
        return layers.Dense(4)(x)

    model, x = model_of((None, 3), body), normal(32, 20, 3)
    quantized(model, x).export(tmp_path / name, input_signature=[tf.TensorSpec((2, 20, 3))])
    assert_close(model(x[:2]), kquant.load(tmp_path / name)(x[:2]), 25)
