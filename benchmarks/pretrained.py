"""Pretrained timm CNNs as flat Keras models, and the images to measure them on."""

from pathlib import Path

import keras
import numpy as np
from huggingface_hub import hf_hub_download
from keras import layers
from safetensors.numpy import load_file

# For each stage of an inverted-residual net: its stride and its activation.
R, H = "relu", "hard_swish"
MOBILE_STAGES = {
    "mobilenetv2_100.ra_in1k": [(stride, "relu6") for stride in (1, 2, 2, 2, 1, 2, 1)],
    "efficientnet_b0.ra_in1k": [(stride, "swish") for stride in (1, 2, 2, 2, 1, 2, 1)],
    "mobilenetv3_large_100.ra_in1k": [(1, R), (2, R), (2, R), (2, H), (1, H), (2, H), (1, H)],
    "mobilenetv3_small_100.lamb_in1k": [(2, R), (2, R), (2, H), (1, H), (2, H), (1, H)],
}
NAMES = ["resnet50.a1_in1k", "resnet18.a1_in1k", *MOBILE_STAGES]
COMMON = {
    "ResNet50": "resnet50.a1_in1k",
    "MobileNetV2": "mobilenetv2_100.ra_in1k",
    "EfficientNet-B0": "efficientnet_b0.ra_in1k",
    "MobileNetV3Large": "mobilenetv3_large_100.ra_in1k",
}


def images(folder, mean=(0.485, 0.456, 0.406), deviation=(0.229, 0.224, 0.225)):
    """Normalized 224x224 images, and the class index that each file is named after."""
    files = sorted(Path(folder).glob("*.jpg"))
    pixels = np.stack([np.asarray(keras.utils.load_img(f, target_size=(224, 224))) for f in files])
    normalized = (pixels / 255 - mean) / deviation
    return normalized.astype("float32"), np.array([int(file.stem) for file in files])


def timm(name):
    """The model `timm/<name>`, which returns logits."""
    builder = Builder(load_file(hf_hub_download(f"timm/{name}", "model.safetensors")))
    inputs = keras.Input((224, 224, 3), name="image")
    is_resnet = name.startswith("resnet")
    outputs = builder.resnet(inputs) if is_resnet else builder.mobile(inputs, MOBILE_STAGES[name])
    return keras.Model(inputs, outputs, name=name.split(".")[0])


class Builder:
    def __init__(self, weights):
        self.weights = weights

    def has(self, key):
        return any(name.startswith(f"{key}.") for name in self.weights)

    def blocks(self, prefix):
        return [f"{prefix}.{index}" for index in range(32) if self.has(f"{prefix}.{index}")]

    def loaded(self, layer, x, *values):
        y = layer(x)
        layer.set_weights([value for value in values if value is not None])
        return y

    def conv(self, x, key, norm=None, activation=None, stride=1):
        kernel, bias = self.weights[f"{key}.weight"], self.weights.get(f"{key}.bias")
        filters, inputs, size, _ = kernel.shape
        options = {"strides": stride, "use_bias": bias is not None, "name": key}
        if stride > 1 and size > 1:  # PyTorch pads evenly, and Keras's "same" does not.
            x = layers.ZeroPadding2D(size // 2)(x)
        else:
            options["padding"] = "same"
        if inputs == 1:
            layer, axes = layers.DepthwiseConv2D(size, **options), (2, 3, 0, 1)
        else:
            layer, axes = layers.Conv2D(filters, size, **options), (2, 3, 1, 0)
        x = self.loaded(layer, x, kernel.transpose(axes), bias)
        if norm:
            parts = ("weight", "bias", "running_mean", "running_var")
            values = (self.weights[f"{norm}.{part}"] for part in parts)
            x = self.loaded(layers.BatchNormalization(epsilon=1e-5, name=norm), x, *values)
        return layers.Activation(activation)(x) if activation else x

    def dense(self, x, key):
        kernel, bias = self.weights[f"{key}.weight"], self.weights[f"{key}.bias"]
        return self.loaded(layers.Dense(len(bias), name=key), x, kernel.T, bias)

    def resnet(self, x):
        x = self.conv(x, "conv1", "bn1", "relu", stride=2)
        x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
        for stage in (1, 2, 3, 4):
            for index, key in enumerate(self.blocks(f"layer{stage}")):
                stride, y = 2 if stage > 1 and index == 0 else 1, x
                depth = 3 if self.has(f"{key}.conv3") else 2
                if self.has(f"{key}.downsample"):
                    x = self.conv(x, f"{key}.downsample.0", f"{key}.downsample.1", None, stride)
                for n in range(1, depth + 1):
                    activation, step = (
                        "relu" if n < depth else None,
                        stride if n == depth - 1 else 1,
                    )
                    y = self.conv(y, f"{key}.conv{n}", f"{key}.bn{n}", activation, step)
                x = layers.ReLU()(layers.Add()([x, y]))
        return self.dense(layers.GlobalAveragePooling2D()(x), "fc")

    def mobile(self, x, stages):
        outer = stages[-1][1]
        x = self.conv(x, "conv_stem", "bn1", outer, stride=2)
        for stage, (stride, activation) in enumerate(stages):
            for index, key in enumerate(self.blocks(f"blocks.{stage}")):
                x = self.inverted_residual(x, key, activation, stride if index == 0 else 1)
        if self.has("bn2"):
            x = layers.GlobalAveragePooling2D()(self.conv(x, "conv_head", "bn2", outer))
        else:
            x = layers.GlobalAveragePooling2D(keepdims=True)(x)
            x = layers.Flatten()(self.conv(x, "conv_head", None, outer))
        return self.dense(x, "classifier")

    def inverted_residual(self, x, key, activation, stride):
        if self.has(f"{key}.conv"):
            return self.conv(x, f"{key}.conv", f"{key}.bn1", activation)
        expands, y = self.has(f"{key}.conv_pwl"), x
        if expands:
            y = self.conv(y, f"{key}.conv_pw", f"{key}.bn1", activation)
        y = self.conv(y, f"{key}.conv_dw", f"{key}.bn{1 + expands}", activation, stride)
        if self.has(f"{key}.se"):
            inner, last = ("swish", "sigmoid") if activation == "swish" else (R, "hard_sigmoid")
            gate = layers.GlobalAveragePooling2D(keepdims=True)(y)
            gate = self.conv(gate, f"{key}.se.conv_reduce", None, inner)
            y = layers.Multiply()([y, self.conv(gate, f"{key}.se.conv_expand", None, last)])
        y = self.conv(
            y, f"{key}.conv_pwl" if expands else f"{key}.conv_pw", f"{key}.bn{2 + expands}"
        )
        return layers.Add()([x, y]) if x.shape == y.shape else y
