"""Trains a small residual CNN on scikit-learn's digits, fine-tunes it for int8, and compares."""

import tempfile
import timeit

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import kquant


def conv(x):
    x = layers.Conv2D(64, 3, padding="same", use_bias=False)(x)
    return layers.BatchNormalization(momentum=0.8)(x)


def residual_cnn():
    inputs = keras.Input((8, 8, 1))
    x = layers.ReLU()(conv(inputs))
    for _ in range(2):
        x = layers.ReLU()(x + conv(layers.ReLU()(conv(x))))
    return keras.Model(inputs, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))


keras.utils.set_random_seed(0)
digits = load_digits()
images = (digits.images[..., None] / 16).astype("float32")
x_train, x_test, y_train, y_test = train_test_split(images, digits.target, random_state=0)
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

print("Training in float...")
model = residual_cnn()
model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(3e-3, 250)), loss)
model.fit(x_train, y_train, epochs=6, verbose=0)

print("Fine-tuning for int8...")
qmodel = kquant.quantize_model(model)
qmodel.compile(keras.optimizers.Adam(1e-4), loss)
schedule = [
    kquant.callbacks.Calibration(x_train[:256]),
    kquant.callbacks.FreezeBatchNorm(epoch=1),
    kquant.callbacks.FreezeRanges(epoch=2),
]
qmodel.fit(x_train, y_train, epochs=3, callbacks=schedule, verbose=0)

with tempfile.TemporaryDirectory() as folder:
    report = qmodel.export(folder)
    int8_model = kquant.load(folder)
print(report, end="\n\n")

for name, run, size in (
    ("float", tf.function(model), report.float_size),
    ("int8", int8_model, report.size),
):
    accuracy = np.mean(np.argmax(run(x_test), 1) == y_test)
    seconds = min(timeit.repeat(lambda run=run: run(x_test), number=1, repeat=10))
    speed = f"{seconds * 1e3:.1f} ms for {len(x_test)} images"
    print(f"{name:>5}: accuracy {accuracy:.1%}, {size / 1e3:.0f} kB, {speed}")
