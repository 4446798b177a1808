"""Move a model that tensorflow-model-optimization trained to kquant, and export it as int8."""

import tempfile
from pathlib import Path

import numpy as np
import tensorflow_model_optimization as tfmot
import tf_keras
from tf_keras import layers

import kquant

# Noisy images with a bright stripe. The label is the stripe's row.
tf_keras.utils.set_random_seed(0)
labels = np.random.randint(0, 8, 2500)
images = np.random.rand(2500, 8, 8, 1).astype("float32") + np.eye(8)[labels, :, None, None] / 2
train, test = slice(2000), slice(2000, None)

# What you already have: a Keras 2 model, trained with tfmot.
model = tf_keras.Sequential(
    [
        tf_keras.Input((8, 8, 1)),
        layers.Conv2D(16, 3, padding="same", activation="relu"),
        layers.Flatten(),
        layers.Dense(8),
    ]
)
trained = tfmot.quantization.keras.quantize_model(model)
trained.compile("adam", tf_keras.losses.SparseCategoricalCrossentropy(from_logits=True))
trained.fit(images[train], labels[train], epochs=3, verbose=0)

# The move keeps the weights and the learned ranges, so it needs no data.
qmodel = kquant.from_tfmot(trained)

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "int8")  # Or "int8.onnx", or "int8.tflite".
    print(qmodel.export(path))
    for name, run in {"tfmot": trained, "int8": kquant.load(path)}.items():
        print(f"{name} accuracy: {np.mean(np.argmax(run(images[test]), -1) == labels[test]):.1%}")
