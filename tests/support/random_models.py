"""Seeded random models with what real ones have, held to their own float answers.

They take images, padded sequences or tables, and have masks, guards, mixed scales and offsets,
slices, Lambdas, padding values, mixed precision and frozen layers.
"""

import random
import tempfile
import warnings
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

import kquant
from support import FORMATS, randomized
from support.random_graphs import BLOCKS, grown

COUNT = 64


def random_case(seed):
    """A model, and data for it."""
    keras.utils.set_random_seed(seed)
    rng, generator = random.Random(seed), np.random.default_rng(seed)
    inputs, data, tensors = rng.choice([_images, _sequences, _tables])(rng, generator)
    ends = [tensors[-1], *rng.sample(tensors[1:-1], rng.random() < 0.3)]
    model = randomized(keras.Model(inputs, [_head(rng, y) for y in ends]))
    _settle(model, data)
    for layer in model.layers:
        layer.trainable = rng.random() > 0.2
    return model, data


def _settle(model, data):
    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
    model(data, training=True)


def _scales(rng, count):
    """Of channels: all alike, or spread over decades."""
    decades = rng.choice([0, 0, 1, 3])
    return np.float32([10 ** rng.uniform(-decades / 2, decades) for _ in range(count)])


def _precision(rng):
    return rng.choice([None] * 7 + ["mixed_float16"])


def _images(rng, generator):
    shape = (rng.randint(6, 12), rng.randint(6, 12), rng.choice([1, 3, 4, 8]))
    if rng.random() < 0.3:
        inputs = keras.Input(shape, dtype="uint8")
        data = generator.integers(0, 256, (COUNT, *shape), "uint8")
        first = layers.Rescaling(1 / 127.5, rng.choice([0, -1]))(inputs)
    else:
        inputs = first = keras.Input(shape)
        data = generator.normal(rng.choice([0, 0, 3]), 1, (COUNT, *shape)).astype("float32")
        data *= 1 + generator.random((COUNT, 1, 1, shape[-1]), "float32")
    blocks = [*BLOCKS, _guard, _lambda, _rescale, _filled_pool, _slice, _squeeze_excite]
    return inputs, data, grown(rng, first, blocks, rng.randint(3, 7))


def _sequences(rng, generator):
    length, width = rng.randint(5, 12), rng.choice([8, 16])
    live = np.arange(length) < generator.integers(2, length + 1, (COUNT, 1))
    if rng.random() < 0.5:
        inputs = keras.Input((length,), dtype="int32")
        data = (generator.integers(1, 50, (COUNT, length)) * live).astype("int32")
        mask = ops.cast(inputs > 0, "float32")
        first = layers.Embedding(50, width)(inputs) * 20
    else:
        inputs = [keras.Input((length, width)), keras.Input((length,))]
        values = generator.standard_normal((COUNT, length, width), "float32")
        data = [np.where(live[..., None], values, rng.choice([0, -1])), live.astype("float32")]
        first, mask = inputs
    blocks = [_dense, _dense, _conv_1d, _guard, _lambda, _rescale, _layer_norm]
    blocks += [lambda rng, x, _: _attention(rng, x, mask)] * 2
    tensors = grown(rng, first, blocks, rng.randint(2, 5))
    return inputs, data, [*tensors, _masked(rng, _dense(rng, tensors[-1]), mask[..., None])]


def _tables(rng, generator):
    width = rng.choice([7, 20, 65, 130])
    scales = _scales(rng, width)
    offsets = scales * generator.normal(0, rng.choice([0, 1, 30]), width).astype("float32")
    data = generator.standard_normal((COUNT, width), "float32") * scales + offsets
    data[:, 0] = generator.integers(0, 1000, COUNT)
    inputs = keras.Input((width,))
    x = inputs[:, 1:]
    if rng.random() < 0.2:
        data[:, 1:][generator.random((COUNT, width - 1)) < 0.1] = np.nan
        x = ops.where(ops.isnan(x), offsets[1:], x)
    if rng.random() < 0.7:
        x = layers.Normalization(mean=offsets[1:], variance=scales[1:] ** 2)(x)
    if rng.random() < 0.4:
        x = layers.Concatenate()([x, layers.Embedding(1000, 4)(ops.cast(inputs[:, 0], "int32"))])
    blocks = [_dense, _dense, _dense, _guard, _rescale, _layer_norm, _slice, _cross]
    return inputs, data, grown(rng, _dense(rng, x), blocks, rng.randint(2, 5))


def _dense(rng, x, _=None):
    activation = rng.choice([None, "relu", "relu", "gelu", "swish"])
    return layers.Dense(rng.choice([8, 33, 96]), activation)(x)


def _conv_1d(rng, x, _):
    precision, padding = _precision(rng), rng.choice(["same", "causal"])
    x = layers.Conv1D(16, 3, padding=padding, dtype=precision)(x)
    return ops.cast(layers.ReLU(dtype=precision)(x), "float32")


def _layer_norm(rng, x, _):
    return layers.LayerNormalization()(x)


def _cross(rng, x, _):
    return x * layers.Dense(x.shape[-1])(x) + x


def _attention(rng, x, mask):
    x = layers.LayerNormalization()(x)
    if rng.random() < 0.5:
        return x + layers.MultiHeadAttention(2, 8)(x, x, attention_mask=mask[:, None] > 0)
    scores = ops.matmul(layers.Dense(8)(x), ops.transpose(layers.Dense(8)(x), (0, 2, 1))) / 3
    fill = rng.choice([-1e4, -1e9])
    return ops.matmul(ops.softmax(scores + (1 - mask[:, None]) * fill), x)


def _masked(rng, y, mask):
    ways = [
        lambda: y * mask,
        lambda: ops.sum(y * mask, 1) / ops.maximum(ops.sum(mask, 1), 1e-9),
        lambda: layers.GlobalMaxPooling1D()(y + (1 - mask) * -1e9),
        lambda: ops.max(ops.where(mask > 0, y, -np.inf), 1),
        lambda: ops.sum(y * layers.Softmax(1)(layers.Dense(1)(y) + (mask - 1) * 1e9), 1),
    ]
    return rng.choice(ways)()


def _guard(rng, x, _):
    guards = [
        lambda: ops.log(ops.sigmoid(x) + 1e-7),
        lambda: ops.log(ops.maximum(x, 1e-6)),
        lambda: ops.sqrt(ops.relu(x) + 1e-6),
        lambda: x / ops.maximum(ops.max(ops.abs(x), -1, keepdims=True), 1e-9),
        lambda: ops.clip(x, -1.5, 2.5),
        lambda: ops.log1p(ops.abs(x)),
    ]
    return rng.choice(guards)()


def _lambda(rng, x, _):
    functions = [
        lambda x: x * tf.sigmoid(tf.reduce_mean(x, 1, keepdims=True)),
        lambda x: tf.concat([x[:, 1:], x[:, :1]], 1),
        lambda x: x - tf.reduce_mean(x, 1, keepdims=True),
        lambda x: tf.reverse(x, [1]),
        lambda x: x * tf.sigmoid(1.702 * x),
        lambda x: tf.nn.relu6(x + 3) * x / 6,
    ]
    return layers.Lambda(rng.choice(functions))(x)


def _rescale(rng, x, _):
    scales = _scales(rng, x.shape[-1]) ** 0.5
    return x * scales + rng.choice([0, 0, 1, 20]) * scales


def _filled_pool(rng, x, _):
    amounts = [(0, 0), (1, 1), (1, 1), (0, 0)]
    x = ops.pad(x, amounts, constant_values=rng.choice([-np.inf, -1e9, -1.0, 0.5]))
    return layers.MaxPooling2D(3, rng.choice([1, 2]))(x)


def _slice(rng, x, _):
    return x[..., rng.choice([slice(1, None), slice(None, None, 2)])] if x.shape[-1] > 2 else x


def _squeeze_excite(rng, x, _):
    means = layers.GlobalAveragePooling2D(keepdims=True)(x)
    return x * layers.Conv2D(x.shape[-1], 1, activation="sigmoid")(means)


def _head(rng, y):
    if len(y.shape) == 4 and rng.random() < 0.5:
        y = rng.choice([layers.Flatten, layers.GlobalMaxPooling2D])()(y)
    heads = [
        lambda: y,
        lambda: layers.Dense(5)(y),
        lambda: layers.Dense(3)(y) * np.float32([1000, 10, 1]),
        lambda: layers.Dense(4)(y) + np.float32([0, -1e4, 300, 0]),
        lambda: layers.Dense(5, "softmax")(layers.LayerNormalization()(y)),
    ]
    return rng.choice(heads[: 5 if y.shape[-1] > 2 else 4])()


def channel_figures(exact, actual):
    """The SQNR of the worst and of the median channel, apart from kquant's own measure.

    A channel that barely varies, such as a relu that seldom fires, is held to a tenth of the
    median channel's deviation, unless there are so few that each must matter.
    """
    exact, actual = (np.asarray(y, "float64").reshape(-1, y.shape[-1]) for y in (exact, actual))
    assert np.isfinite(actual).all()
    signal, noise = exact.var(0), np.mean((exact - actual) ** 2, 0)
    is_sparse = np.mean(exact == np.median(exact, 0), 0) > 0.8
    usual = np.median(signal[~is_sparse]) if not is_sparse.all() else np.mean(exact**2)
    floor = np.where(is_sparse, usual, usual / 100 if len(signal) > 5 else 0)
    power = np.mean(exact**2, 0)
    constant = np.where(signal < 1e-9 * power, 1e-4 * power, 1e-10)
    signal = np.maximum(signal, np.maximum(floor, constant))
    figures = 10 * np.log10(signal / (noise + 1e-40))
    return figures.min(), np.median(figures)


def check(seed):
    """Export one model in every format with the default Config, and compare with the model."""
    model, data = random_case(seed)
    exact = keras.tree.flatten(model(data))
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("error", "Accuracy collapsed")
        warnings.filterwarnings("ignore", "Almost nothing")
        qmodel = kquant.quantize_model(model, data)
        for name in (*FORMATS, "xla.pb") if seed % 4 == 0 else FORMATS:
            qmodel.export(Path(folder, name), **{"engine": "xla"} if name == "xla.pb" else {})
            run = kquant.load(Path(folder, name))
            for want, got in zip(exact, keras.tree.flatten(run(data)), strict=True):
                assert want.shape == got.shape
                worst, usual = channel_figures(want, got)
                assert worst > 6 and usual > 10, f"{name}: {worst:.1f} and {usual:.1f} dB"
