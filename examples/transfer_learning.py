"""Transfer learning: a new head learns on the int8 features of a frozen backbone."""

import keras
import numpy as np
from keras import layers
from sklearn.datasets import load_digits

import kquant

digits = load_digits()
x, y = digits.images[..., None] / 16, digits.target
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

# A stand-in for a pretrained backbone: it has only ever seen the digits 0 to 4.
features = [layers.Conv2D(32, 3), layers.BatchNormalization(), layers.ReLU(), layers.Flatten()]
backbone = keras.Sequential([keras.Input((8, 8, 1)), *features], name="backbone")
pretrained = keras.Sequential([backbone, layers.Dense(5)])
pretrained.compile("adam", loss)
pretrained.fit(x[y < 5], y[y < 5], epochs=3, verbose=0)

backbone.trainable = False
x, y = x[y >= 5], y[y >= 5] - 5
model = keras.Sequential([keras.Input((8, 8, 1)), backbone, layers.Dense(5)])
qmodel = kquant.quantize_model(model, x[:256])
qmodel.compile(keras.optimizers.Adam(1e-2), loss)
qmodel.fit(x[:700], y[:700], epochs=5, verbose=0)

print(qmodel.export("transfer_int8"))
answers = kquant.load("transfer_int8")(x[700:]).argmax(1)
print(f"Accuracy on the digits 5 to 9: {np.mean(answers == y[700:]):.1%}")
