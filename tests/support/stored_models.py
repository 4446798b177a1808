"""The models behind `tests/fixtures`, and the script that writes a format's fixtures.

A fixture is written once, by the release that it stands for, and never again:

    python tests/support/stored_models.py tests/fixtures/format<version>
"""

import sys
from pathlib import Path

import keras
import numpy as np
from keras import layers, ops

import kquant
from kquant.layers import Annotate, FakeQuantize

EXPORTS = ("export", "export.pb", "export.onnx", "export.tflite")


@keras.saving.register_keras_serializable("tests")
class StoredBlock(keras.Layer):
    def build(self, shape):
        self.wide, self.narrow = layers.Dense(8), layers.Dense(shape[-1])
        self.wide.build(shape)
        self.narrow.build((*shape[:-1], 8))
        self.gain = self.add_weight(shape[-1:], "ones")

    def call(self, x):
        y = self.wide(x)
        return x + self.narrow(y * ops.sigmoid(y)) * self.gain


@keras.saving.register_keras_serializable("tests")
class StoredWholeBlock(StoredBlock):
    def call(self, x):
        return self.narrow(self.wide(x)) * ops.exp(self.gain)


def conv(filters, size=3, **options):
    return layers.Conv2D(filters, size, padding="same", **options)


def residual(x):
    x = layers.ReLU()(layers.BatchNormalization()(conv(4)(x)))
    x = layers.ReLU()(x + layers.BatchNormalization()(conv(4)(x)))
    return layers.Dense(3)(layers.Flatten()(layers.AveragePooling2D(2)(x)))


def squeeze_excite(x):
    x = layers.Concatenate()([conv(4, activation="swish")(x), conv(2, 1, activation="relu")(x)])
    gate = conv(6, 1, activation="sigmoid")(layers.GlobalAveragePooling2D(keepdims=True)(x))
    return conv(2, 1)(layers.UpSampling2D()(x * gate))


def blocks(x):
    return layers.Dense(2)(StoredWholeBlock()(StoredBlock()(x)))


def attention(x):
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x))
    return layers.Dense(2, "softmax")(x)


def annotated(x):
    x = Annotate(layers.Dense(6, "relu"), weight_bits=4)(FakeQuantize(per_channel=True)(x))
    x = Annotate(layers.Dense(6), mode="dynamic")(x)
    return Annotate(layers.Dense(2), mode="float")(x)


def recurrent(x):
    x = layers.GRU(4, return_sequences=True)(layers.Conv1D(4, 2)(x))
    return layers.Dense(2)(layers.TimeDistributed(layers.Dense(4, "relu"))(x))


def sliced(x):
    return layers.Dense(2)(layers.Permute((2, 1))(layers.Dense(4)(x[:, 1:, 1:])))


def guarded(x):
    x = layers.Dense(4)(x)
    return layers.Dense(2)(x / (1 + ops.maximum(ops.sum(x, 1, keepdims=True), 1e-9)))


def mixed_precision(x):
    x = layers.Dense(4, dtype="mixed_float16")(x)
    x = layers.Activation("swish", dtype="mixed_float16")(x)
    return layers.Dense(2)(x)


MODELS = {
    "residual": (residual, (4, 4, 3), {}),
    "squeeze_excite": (squeeze_excite, (4, 4, 3), {"target": "litert"}),
    "blocks": (blocks, (3, 4), {}),
    "attention": (attention, (3, 4), {}),
    "annotated": (annotated, (3, 4), {}),
    "recurrent": (recurrent, (4, 3), {}),
    "sliced": (sliced, (4, 4), {"target": "onnx"}),
    "guarded": (guarded, (3, 4), {}),
    "mixed_precision": (mixed_precision, (3, 4), {}),
}


def float_model(name):
    body, shape, _ = MODELS[name]
    inputs = keras.Input(shape)
    return keras.Model(inputs, body(inputs))


def data(model):
    generator = np.random.default_rng(0)
    shapes = (model.input_shape, model.output_shape)
    return [generator.standard_normal((16, *shape[1:]), "float32") for shape in shapes]


def write(folder):
    """Each model after a few steps of training, its answers, and its answers one step later."""
    answers = {}
    for name, (*_, options) in MODELS.items():
        keras.utils.set_random_seed(0)
        model = float_model(name)
        x, y = data(model)
        qmodel = kquant.quantize_model(model, x, config=kquant.Config(**options))
        qmodel.compile(keras.optimizers.Adam(1e-2), "mse")
        qmodel.fit(x, y, batch_size=4, verbose=0)
        qmodel.save(folder / f"{name}.keras")
        if name == "residual":
            qmodel.save_weights(folder / f"{name}.weights.h5")
            for export in EXPORTS:
                qmodel.export(folder / export)
                answers[export] = kquant.load(folder / export)(x)
        answers[name] = qmodel(x)
        qmodel.train_on_batch(x, y)
        answers[f"{name} trained"] = qmodel(x)
    np.savez_compressed(folder / "answers.npz", **answers)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
