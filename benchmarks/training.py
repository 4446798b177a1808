"""Times a training step beside Keras 3's float step and tensorflow-model-optimization's.

Usage: python benchmarks/training.py
"""

import keras
import numpy as np
from timing import race

import kquant

SHAPE, BATCH, CLASSES = (96, 96, 3), 16, 10


def stepper(model, x, y):
    model.compile("sgd", "sparse_categorical_crossentropy")
    return lambda: model.train_on_batch(x, y)


def contenders(name, x, y):
    options = {"weights": None, "input_shape": SHAPE, "classes": CLASSES}
    model = getattr(keras.applications, name)(**options)
    moving, frozen = kquant.quantize_model(model), kquant.quantize_model(model)
    steps = {"float": model, "kquant": moving, "kquant, batch norm frozen": frozen}
    steps = {label: stepper(each, x, y) for label, each in steps.items()}
    steps["kquant, batch norm frozen"]()
    frozen.freeze_batch_norm()

    import tensorflow_model_optimization as tfmot
    import tf_keras

    old = tfmot.quantization.keras.quantize_model(getattr(tf_keras.applications, name)(**options))
    return steps | {"tfmot": stepper(old, x, y)}


if __name__ == "__main__":
    generator = np.random.default_rng(0)
    x = generator.standard_normal((BATCH, *SHAPE), "float32")
    y = generator.integers(0, CLASSES, BATCH)
    for name in ("MobileNetV2", "ResNet50"):
        times = race(contenders(name, x, y), rounds=21)
        for label, time in times.items():
            ratios = f"{time / times['float']:.2f}x float, {time / times['tfmot']:.2f}x tfmot"
            print(f"{name}, {label}: {time:.0f} ms ({ratios})", flush=True)
