"""Post-training quantization of a pretrained model.

Usage: python examples/post_training.py FOLDER_OF_IMAGES [SAVED_KERAS_MODEL]

About a hundred typical images are enough. The default model is MobileNetV2 with its ImageNet
weights, which Keras downloads.
"""

import sys

import keras

import kquant

folder, *saved = sys.argv[1:]
model = keras.models.load_model(*saved) if saved else keras.applications.MobileNetV2()

size = model.input_shape[1:3]
images = keras.utils.image_dataset_from_directory(folder, None, image_size=size, shuffle=False)
samples = images.map(keras.applications.mobilenet_v2.preprocess_input)  # As in training.

qmodel = kquant.quantize_model(model, samples)
print(qmodel.export("model_int8"))
print(kquant.compare(model, qmodel, samples))
