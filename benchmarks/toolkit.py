"""Times wrapping and export, on ResNet50 and on ever deeper models.

Usage: python benchmarks/toolkit.py
"""

import sys
import tempfile
import time

import keras
from keras import layers
from models import application, conv_block, samples, settled

import kquant


def deep_net(depth):
    inputs = x = keras.Input((8, 8, 16))
    for _ in range(depth // 7):
        x = layers.ReLU()(x + conv_block(conv_block(x, 16), 16, activation=None))
    return settled(keras.Model(inputs, x, name=f"{depth} layers"))


def seconds(action, *args):
    start = time.perf_counter()
    result = action(*args)
    return result, time.perf_counter() - start


def report(model):
    config = kquant.Config(force_int8=True)  # Or calibration would mend these random weights.
    qmodel, wrap = seconds(lambda: kquant.quantize_model(model, config=config))
    _, calibrate = seconds(kquant.calibrate, qmodel, samples(model, 4))
    with tempfile.TemporaryDirectory() as folder:
        _, export = seconds(qmodel.export, folder)
        _, load = seconds(kquant.load, folder)
    times = {"wrap": wrap, "calibrate": calibrate, "export": export, "load": load}
    print(model.name, ", ".join(f"{step} {t:.1f} s" for step, t in times.items()), flush=True)


if __name__ == "__main__":
    sys.setrecursionlimit(10_000)  # Keras itself recurses over a model's depth.
    report(application("ResNet50"))
    for depth in (500, 1000, 2000):
        report(deep_net(depth))
