import os
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from models import fashion_mnist
from support import TINY, assert_close, count, integer_graph, kernel_counts, run_python
from tf_keras import layers

import kquant
from kquant.converters.ir import IntLinear
from kquant.core.metrics import sqnr
from kquant.importers import as_keras3
from kquant.importers.keras2 import converted
from kquant.runtime.formats import format_of

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
EXPORTS = ("int8", "int8.onnx", "int8.tflite")
X = np.random.default_rng(0).random((64, 12, 12, 3), "float32")
Y = np.random.default_rng(1).integers(0, 10, 64)


@pytest.fixture(scope="module")
def tfmot():
    """Imported so that `tf.keras` and the environment stay as they are for other tests."""
    assert tf.keras.version().startswith("3.")
    with mock.patch.dict(os.environ):
        import tensorflow_model_optimization
    return tensorflow_model_optimization


def residual_net(shape=(12, 12, 3), width=8):
    def normalized(x):
        return layers.BatchNormalization(momentum=0.9)(x)

    tf_keras.utils.set_random_seed(0)
    inputs = tf_keras.Input(shape, name="image")
    x = layers.Conv2D(width, 3, 2, "same", use_bias=False, name="stem")(inputs)
    x = layers.ReLU(name="stem_relu")(normalized(x))
    y = layers.ReLU(6.0)(normalized(layers.DepthwiseConv2D(3, padding="same", name="deep")(x)))
    y = normalized(layers.Conv2D(width, 1, name="project")(y))
    x = layers.ReLU(name="sum_relu")(layers.Add()([x, y]))
    x = layers.Conv2D(2 * width, 3, activation="relu", name="last")(layers.MaxPooling2D()(x))
    return tf_keras.Model(inputs, layers.Dense(10, name="head")(layers.Flatten()(x)))


def trained(model, x=X, y=Y, epochs=4, batch_size=8, rate=1e-3, **options):
    package = keras if isinstance(model, keras.Model) else tf_keras
    loss = package.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(package.optimizers.Adam(rate), loss)
    model.fit(x, y, batch_size, epochs, verbose=0, **options)
    return model


@pytest.fixture(scope="module")
def qat(tfmot):
    return trained(tfmot.quantization.keras.quantize_model(residual_net()))


def test_from_tfmot_keeps_weights_and_learned_ranges(qat):
    before = qat.get_weights()
    qmodel = kquant.from_tfmot(qat)
    stored = {variable.name: variable.numpy() for variable in qat.weights}
    for name, weight in [("stem", "kernel"), ("deep", "depthwise_kernel"), ("head", "kernel")]:
        np.testing.assert_array_equal(qmodel.get_layer(name).kernel, stored[f"{name}/{weight}:0"])
    for name, variable in [
        ("stem_relu", "quant_stem_relu/output_max:0"),
        ("sum_relu", "quant_sum_relu/output_max:0"),
        ("last", "quant_last/post_activation_max:0"),
    ]:
        qparams = qmodel.get_layer(f"{name}_quantizer").qparams()
        np.testing.assert_allclose(qparams.scale, stored[variable] / 255, rtol=1e-5)
    for old, new in zip(before, qat.get_weights(), strict=True):
        np.testing.assert_array_equal(old, new)
    assert kquant.summary(qmodel).int8_share == 1


@pytest.mark.parametrize("name", EXPORTS)
def test_from_tfmot_exports_to_every_format(qat, name, tmp_path):
    target = format_of(Path(name)).target
    report = kquant.from_tfmot(qat, target=target).export(tmp_path / name)
    assert report.calibrated
    # tfmot's ranges are wide after so few steps, so its own noise sets the bar.
    exact, exported = converted(qat)(X), kquant.load(tmp_path / name)(X)
    assert sqnr(exact, exported) >= sqnr(exact, qat(X)) > 15
    assert sqnr(qat(X), exported) >= sqnr(exact, qat(X)) - 3  # Two independent noises.
    if name == "int8":
        assert count(kernel_counts(tmp_path / name), "Conv", "Sum") == 1


def test_from_tfmot_follows_partial_quantization(tfmot):
    api = tfmot.quantization.keras
    first = api.quantize_annotate_layer(layers.Conv2D(8, 3, activation="relu", name="quantized"))
    rest = [layers.GlobalAveragePooling2D(), layers.Dense(10, name="left")]
    model = tf_keras.Sequential([tf_keras.Input(X.shape[1:]), first, *rest])
    model = trained(api.quantize_apply(model), epochs=1)
    qmodel = kquant.from_tfmot(model)
    rows = {row.layer: row.precision for row in kquant.summary(qmodel).rows}
    assert (rows["quantized"], rows["left"]) == ("int8", "float")
    assert_close(model(X), qmodel(X), 35)


def test_ranges_that_tfmot_lacks_are_derived_or_measured(tfmot):
    def quantize_aware(activation):
        inputs = tf_keras.Input(X.shape[1:])
        x = layers.Concatenate()([layers.Conv2D(4, 1)(inputs), layers.Conv2D(4, 1)(inputs)])
        x = layers.Flatten()(layers.Conv2D(4, 3, activation=activation)(x))
        model = tf_keras.Model(inputs, layers.Dense(10)(x))
        model = tfmot.quantization.keras.quantize_model(model)
        model(X, training=True)
        return model

    model = quantize_aware("sigmoid")
    assert_close(model(X), kquant.from_tfmot(model)(X), 30)
    model = quantize_aware("swish")
    with pytest.raises(kquant.KQuantError, match=r"learned no range .* `calibration_data`"):
        kquant.from_tfmot(model)
    assert_close(model(X), kquant.from_tfmot(model, X)(X), 20)


def test_wrong_models_are_refused(tfmot, qat):
    class Own(layers.Dense):
        pass

    class Subclassed(tf_keras.Model):
        pass

    own = tf_keras.Sequential([tf_keras.Input((4,)), Own(2, name="own")])
    for function, model, message in [
        (kquant.quantize_model, qat, "from_tfmot"),
        (kquant.from_tfmot, as_keras3(residual_net()), "Keras 2"),
        (kquant.from_tfmot, tfmot.quantization.keras.quantize_model(residual_net()), "never been"),
        (kquant.quantize_model, own, "'own' .* does not convert"),
        (kquant.quantize_model, Subclassed(), "subclassed"),
    ]:
        with pytest.raises(kquant.KQuantError, match=message):
            function(model)


def test_keras2_layers_compute_the_same_in_keras3(tmp_path):
    image = tf_keras.Input(X.shape[1:], name="image")
    tokens = tf_keras.Input((5,), dtype="int32", name="tokens")
    normalization = layers.Normalization()
    normalization.adapt(X)
    shared = layers.SeparableConv2D(3, 3, padding="same", activation="hard_sigmoid")
    inner = [layers.Conv2DTranspose(4, 2, kernel_regularizer="l2"), layers.LeakyReLU(0.1)]
    x = tf_keras.Sequential([*inner, layers.BatchNormalization(name="a/b"), layers.PReLU()])(
        shared(shared(layers.RandomFlip()(normalization(image / 2 - 1))))
    )
    x = layers.Multiply(name="multiply")([x, tf.nn.relu6(x + 3.0) * (1 / 6)])
    x = layers.Lambda(lambda x: x**2)(tf.transpose(x[:, 1:], (0, 2, 1, 3)))
    x = tf.reduce_mean(tf.concat(tf.split(x, 2, -1), axis=1), axis=(1, 2))
    y = layers.Embedding(10, 8, mask_zero=True)(tokens)
    y = layers.LayerNormalization()(y + layers.MultiHeadAttention(2, 4)(y, y))
    y = layers.Bidirectional(layers.LSTM(4))(layers.TimeDistributed(layers.Dense(4))(y))
    model = tf_keras.Model({"image": image, "tokens": tokens}, {"x": layers.Dense(3)(x), "y": y})
    data = {"image": X, "tokens": np.random.default_rng(0).integers(1, 10, (64, 5), "int32")}
    ported = as_keras3(model)
    assert_close(model(data, training=False), ported(data, training=False), 100)
    assert ported.count_params() == model.count_params()
    assert float(sum(ported.losses)) == pytest.approx(float(sum(model.losses)))
    kquant.quantize_model(model, data).export(tmp_path / "int8")
    assert_close(model(data, training=False), kquant.load(tmp_path / "int8")(data), 25)


def integer_kernels(qmodel):
    nodes = integer_graph(qmodel).nodes
    return {node.name: node.op.weights for node in nodes if isinstance(node.op, IntLinear)}


@pytest.mark.parametrize("strip", [False, True])
def test_pruned_zeros_survive_calibration_training_and_saving(tfmot, strip, tmp_path):
    api = tfmot.sparsity.keras
    model = api.prune_low_magnitude(residual_net(), api.ConstantSparsity(0.5, 0, frequency=1))
    trained(model, epochs=1, callbacks=[api.UpdatePruningStep()])
    config = kquant.Config(**TINY)
    qmodel = kquant.quantize_model(api.strip_pruning(model) if strip else model, X, config=config)
    assert_close(model(X), qmodel(X), 25)
    zeros = {name: qmodel.get_layer(name).kernel.numpy() == 0 for name in ("stem", "last", "head")}
    calibrated = integer_kernels(qmodel)
    qmodel.save(tmp_path / "qat.keras")
    tuned = integer_kernels(trained(keras.models.load_model(tmp_path / "qat.keras"), epochs=1))
    for name, pruned in zeros.items():
        assert pruned.mean() == 0.5
        assert not calibrated[name][pruned].any()
        assert not tuned[name][pruned].any()
        assert np.any(tuned[name] != calibrated[name])


@pytest.mark.parametrize("strip", [False, True])
def test_clusters_survive_calibration_and_training(tfmot, strip):
    api = tfmot.clustering.keras
    model = api.cluster_weights(residual_net(), 4, api.CentroidInitialization.LINEAR)
    expected = model(X)
    config = kquant.Config(**TINY)
    qmodel = kquant.quantize_model(
        api.strip_clustering(model) if strip else model, X, config=config
    )
    assert_close(expected, qmodel(X), 25)
    before, calibrated = qmodel.get_layer("last").kernel.numpy(), integer_kernels(qmodel)
    tuned = integer_kernels(trained(qmodel, epochs=1))
    after = qmodel.get_layer("last").kernel.numpy()
    assert len(np.unique(after)) == len(set(zip(before.flat, after.flat, strict=True))) == 4
    assert np.all(after != before)
    for kernels in (calibrated, tuned):
        for name in ("stem", "project", "last", "head"):
            channels = kernels[name].reshape(-1, kernels[name].shape[-1]).T
            assert max(len(np.unique(channel)) for channel in channels) <= 4


def test_kquant_never_imports_tfmot_and_loads_converted_models_alone(tmp_path):
    dense = layers.Dense(8, activation="hard_sigmoid")
    model = tf_keras.Sequential([tf_keras.Input((3,)), dense])
    dense.kernel.assign(np.triu(dense.kernel))
    kquant.quantize_model(model, X[:, 0, 0]).save(tmp_path / "qat.keras")
    code = """
import os, sys, keras, kquant, tensorflow as tf
print(float(keras.models.load_model(sys.argv[1])(tf.ones((1, 3)))[0, 0]))
for name in kquant.__all__:
    getattr(kquant, name)
assert not {"tensorflow_model_optimization", "tf_keras"} & set(sys.modules)
assert "TF_USE_LEGACY_KERAS" not in os.environ and tf.keras.Model is keras.Model
"""
    answer = float(run_python(code, tmp_path / "qat.keras"))
    assert answer == pytest.approx(float(model(np.ones((1, 3)))[0, 0]), abs=0.01)


@pytest.mark.sweep
def test_a_tfmot_model_keeps_its_fashion_mnist_accuracy(tfmot, tmp_path):
    if not FASHION_MNIST.is_dir():
        pytest.skip(f"needs Debian's dataset-fashion-mnist, in {FASHION_MNIST}")
    train, (images, labels) = fashion_mnist(FASHION_MNIST)
    model = trained(residual_net((28, 28, 1), 16), *train, epochs=1, batch_size=64, rate=3e-3)
    model = tfmot.quantization.keras.quantize_model(model)
    trained(model, *train, epochs=1, batch_size=64, rate=3e-4)

    def accuracy(run):
        logits = np.concatenate([run(batch) for batch in np.split(images, 20)])
        return 100 * np.mean(logits.argmax(-1) == labels)

    expected, qmodel, found = accuracy(model), kquant.from_tfmot(model), {}
    for name in EXPORTS:
        qmodel.export(tmp_path / name)
        found[name] = accuracy(kquant.load(tmp_path / name))
    print(f"tfmot {expected:.2f}", *(f"{name} {value:.2f}" for name, value in found.items()))
    assert expected > 85
    assert all(abs(value - expected) <= 0.2 for value in found.values())


def test_a_nested_quantize_aware_model_keeps_its_ranges(tfmot, tmp_path):
    quantize = tfmot.quantization.keras.quantize_model
    base = tf_keras.Sequential(
        [tf_keras.Input(X.shape[1:]), layers.Conv2D(8, 3, activation="relu", name="conv")], "base"
    )
    head = tf_keras.Sequential(
        [tf_keras.Input((10, 10, 8)), layers.Flatten(), layers.Dense(10)], "head"
    )
    inputs = tf_keras.Input(X.shape[1:])
    nested = trained(tf_keras.Model(inputs, quantize(head)(quantize(base)(inputs))))
    qmodel = kquant.from_tfmot(nested)
    assert qmodel.export(tmp_path / "int8").int8_share == 1
    assert_close(nested(X), kquant.load(tmp_path / "int8")(X), 28)  # tfmot rounds its output.
