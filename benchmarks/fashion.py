"""Quantization-aware training on Fashion-MNIST, measured on the exported graph.

Usage: python benchmarks/fashion.py FOLDER_OF_GZ_FILES [SEED ...]
"""

import sys
import tempfile

import keras
import numpy as np
from models import fashion_mnist

import kquant

BATCH, FLOAT_EPOCHS, TUNING_STEPS = 128, 3, 400


def separable_net(api):
    """`api` is keras, or tf_keras for tensorflow-model-optimization."""
    layers = api.layers

    def unit(x, layer):
        return layers.ReLU()(layers.BatchNormalization(momentum=0.9)(layer(x)))

    inputs = api.Input((28, 28, 1))
    x = unit(inputs, layers.Conv2D(16, 3, 2, "same", use_bias=False))
    for filters, stride in ((32, 2), (64, 1), (64, 2)):
        x = unit(x, layers.DepthwiseConv2D(3, stride, "same", use_bias=False))
        x = unit(x, layers.Conv2D(filters, 1, use_bias=False))
    return api.Model(inputs, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))


def residual_net(api):
    layers = api.layers

    def conv(x, filters, stride=1):
        x = layers.Conv2D(filters, 3, stride, "same", use_bias=False)(x)
        return layers.BatchNormalization(momentum=0.9)(x)

    x = inputs = api.Input((28, 28, 1))
    for filters in (16, 32):
        x = layers.ReLU()(conv(x, filters, 2))
        x = layers.ReLU()(x + conv(layers.ReLU()(conv(x, filters)), filters))
    return api.Model(inputs, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))


def fit(api, model, data, rate, epochs, **options):
    """Adam, with a rate that decays to zero."""
    steps = epochs * (len(data[0]) // BATCH)
    optimizer = api.optimizers.Adam(api.optimizers.schedules.CosineDecay(rate, steps))
    loss = api.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, metrics=["accuracy"])
    model.fit(*data, batch_size=BATCH, epochs=epochs, verbose=0, **options)
    return model


def accuracy(logits, labels):
    return 100 * np.mean(np.argmax(logits, 1) == labels)


def exported_accuracy(qmodel, test):
    with tempfile.TemporaryDirectory() as folder:
        qmodel.export(folder)
        return accuracy(kquant.load(folder)(test[0]), test[1])


def measure(build, train, test):
    model = fit(keras, build(keras), train, 1e-2, FLOAT_EPOCHS)
    tuning, samples = [array[: TUNING_STEPS * BATCH] for array in train], train[0][:512]
    results = {"float": accuracy(model.predict(test[0], 500, verbose=0), test[1])}
    qmodel = fit(keras, kquant.quantize_model(model, samples), tuning, 5e-4, 1, shuffle=False)
    results["8-bit QAT, evaluate"] = 100 * qmodel.evaluate(*test, 500, verbose=0)[1]
    results["8-bit QAT, exported"] = exported_accuracy(qmodel, test)
    if build is residual_net:
        return results

    import tensorflow_model_optimization as tfmot
    import tf_keras

    old = build(tf_keras)
    old.set_weights(model.get_weights())
    old = fit(
        tf_keras, tfmot.quantization.keras.quantize_model(old), tuning, 5e-4, 1, shuffle=False
    )
    results["tfmot, simulated"] = accuracy(old.predict(test[0], 500, verbose=0), test[1])

    extras = {"compensated_rounding": False, "bias_correction": False, "channel_scales": False}
    nearest = kquant.Config(weight_bits=3, calibrator="minmax", **extras)
    results["3-bit, nearest"] = exported_accuracy(
        kquant.quantize_model(model, samples, config=nearest), test
    )
    qmodel = kquant.quantize_model(model, samples, config=kquant.Config(weight_bits=3))
    results["3-bit, calibrated"] = exported_accuracy(qmodel, test)
    results["3-bit QAT"] = exported_accuracy(fit(keras, qmodel, tuning, 2e-3, 1), test)
    return results


if __name__ == "__main__":
    train, test = fashion_mnist(sys.argv[1])
    seeds = [int(seed) for seed in sys.argv[2:]] or [0, 1, 2]
    for build, seed in [*((separable_net, seed) for seed in seeds), (residual_net, seeds[0])]:
        keras.utils.set_random_seed(seed)
        results = ", ".join(f"{k} {v:.2f}" for k, v in measure(build, train, test).items())
        print(f"{build.__name__}, seed {seed}: {results}", flush=True)
