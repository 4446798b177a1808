"""Takes many kinds of model through a training step and an export, and times them.

Usage: python benchmarks/sweep.py [NAME ...]
"""

import sys
import tempfile
from functools import partial

import architectures
import keras
import models
import numpy as np
import tensorflow as tf
from timing import race

import kquant

FAMILIES = [
    *("ConvNeXtTiny", "DenseNet121", "EfficientNetB0", "EfficientNetV2B0", "InceptionResNetV2"),
    *("InceptionV3", "MobileNet", "MobileNetV2", "MobileNetV3Small", "NASNetMobile"),
    *("ResNet50", "ResNet50V2", "VGG16", "Xception"),
]
"""The smallest member of each keras.applications family."""

BUILDERS = {name: partial(models.application, name) for name in FAMILIES} | {
    "Two-conv MNIST net": models.mnist_net,
    "Small MLP": models.mlp,
    "ResNeXt": architectures.resnext,
    "ShuffleNetV2": architectures.shufflenet,
    "YOLO-style detector": architectures.darknet,
    "DCGAN generator": architectures.generator,
    "MLP-Mixer": architectures.mixer,
}


def row(name):
    model = BUILDERS[name]()
    x = models.samples(model, 16)
    qmodel = kquant.quantize_model(model)  # The step sets its ranges.
    # One step is not worth compiling.
    qmodel.compile(keras.optimizers.SGD(1e-6), teacher=model, run_eagerly=True)
    loss = qmodel.train_on_batch(x[:2])
    with tempfile.TemporaryDirectory() as folder:
        report = qmodel.export(folder)  # Fails unless the file matches the simulation.
        runs = {"float": tf.function(model), "int8": kquant.load(folder)}
    if not np.isfinite(loss) or (name in FAMILIES and report.int8_share < 0.95):
        sys.exit(f"{name} falls short: loss {loss}\n{report}")
    cells = [name, f"{report.int8_share:.1%}"]
    for batch, rounds in ((1, 7), (16, 3)):
        times = race({label: partial(run, x[:batch]) for label, run in runs.items()}, rounds)
        cells.append(f"{times['float'] / times['int8']:.1f}x")
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    print("| Model | Work in int8 | Speed-up, batch 1 | Batch 16 |\n|---|---|---|---|")
    for name in sys.argv[1:] or BUILDERS:
        print(row(name), flush=True)
        keras.backend.clear_session()
