"""One small model and its data, for tests of what surrounds the numbers."""

import keras
import numpy as np
from keras import layers

X = np.random.default_rng(0).standard_normal((32, 6, 6, 4), "float32")
Y = np.random.default_rng(1).standard_normal((32, 3), "float32")


def tiny_model():
    keras.utils.set_random_seed(0)
    inputs = keras.Input(X.shape[1:], name="image")
    x = layers.Conv2D(8, 3, name="conv")(inputs)
    x = layers.BatchNormalization(momentum=0.9, name="norm")(x)
    x = layers.Flatten(name="flat")(layers.ReLU(name="relu")(x))
    return keras.Model(inputs, layers.Dense(3, name="head")(x))


def values(variables):
    return [variable.numpy() for variable in variables]


def ranges(qmodel):
    """The limits of every quantizer's qparams, as one vector."""
    return np.concatenate([np.ravel(q.limits()) for q in qmodel.simulation.quantizers.values()])


def are_equal(first, second):
    return all(np.array_equal(*pair, equal_nan=True) for pair in zip(first, second, strict=True))
