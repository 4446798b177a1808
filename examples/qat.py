"""Quantization-aware training with callbacks. The best epoch is exported to `digits_int8`."""

import keras
from keras import layers
from sklearn.datasets import load_digits

import kquant

digits = load_digits()
x, y = digits.images[..., None] / 16, digits.target
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

model = keras.Sequential(
    [
        keras.Input((8, 8, 1)),
        layers.Conv2D(32, 3),
        layers.BatchNormalization(momentum=0.9),
        layers.ReLU(),
        layers.Flatten(),
        layers.Dense(10),
    ]
)
model.compile("adam", loss)
model.fit(x[:1500], y[:1500], epochs=3, verbose=0)

qmodel = kquant.quantize_model(model)
qmodel.compile(keras.optimizers.Adam(1e-4), loss, metrics=["accuracy"])
export = kquant.callbacks.Int8Export("digits_int8", monitor="val_accuracy")
schedule = [
    kquant.callbacks.Calibration(x[:256]),
    kquant.callbacks.FreezeBatchNorm(epoch=1),
    kquant.callbacks.FreezeRanges(epoch=2),
    export,
]
validation = x[1500:], y[1500:]
qmodel.fit(x[:1500], y[:1500], validation_data=validation, epochs=3, callbacks=schedule, verbose=2)
qmodel.save("digits_qat.keras")  # To resume from.
print(export.report)
print(f"Best validation accuracy: {export.best:.1%}")
