"""Dynamic mode, which needs no calibration data, beside float.

Usage: python benchmarks/dynamic.py
"""

import tempfile
from functools import partial

import hub
import keras
import tensorflow as tf
from models import application, samples
from timing import race

import kquant


def report(model, x):
    with tempfile.TemporaryDirectory() as folder:
        kquant.quantize_model(model, config=kquant.Config(mode="dynamic")).export(folder)
        runs = {"float": tf.function(model), "dynamic": kquant.load(folder)}
    for size in (1, 4):
        batch = keras.tree.map_structure(lambda array, size=size: array[:size], x)
        times = race({label: partial(run, batch) for label, run in runs.items()}, rounds=5)
        print(f"{model.name}, batch {size}: {times['float'] / times['dynamic']:.2f}x", flush=True)


if __name__ == "__main__":
    report(hub.minilm(), hub.sentences(4))
    vgg = application("VGG16")
    report(vgg, samples(vgg, 4))
