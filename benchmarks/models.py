"""Models for the benchmarks and the tests."""

import keras
import numpy as np


def settled(model, samples):
    """Give a model with random weights the batch-norm statistics of `samples`.

    Without them its activations fade to nothing, and comparing outputs means nothing.
    """
    norms = [
        layer
        for layer in model._flatten_layers()
        if isinstance(layer, keras.layers.BatchNormalization)
    ]
    momenta = [norm.momentum for norm in norms]
    for norm in norms:
        norm.momentum = 0.0
    model(samples, training=True)
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.momentum = momentum
    return model
