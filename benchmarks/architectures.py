"""Kinds of network that keras.applications lacks, with random weights."""

import keras
from keras import layers, ops
from models import conv_block, settled


def resnext():
    """Grouped convs, in the first three stages of ResNeXt-26."""
    inputs = keras.Input((224, 224, 3))
    x = layers.MaxPooling2D(3, 2, "same")(conv_block(inputs, 64, 7, strides=2))
    for width, strides in ((128, 1), (256, 2), (512, 2)):
        skip = conv_block(x, 2 * width, 1, None, strides=strides)
        for stride in (strides, 1):
            y = conv_block(conv_block(x, width, 1), width, groups=32, strides=stride)
            skip = x = layers.ReLU()(conv_block(y, 2 * width, 1, None) + skip)
    return _classifier(inputs, x, "resnext")


def shufflenet():
    """ShuffleNetV2: channels are split, joined and shuffled in every block."""

    def separable(x, width, strides):
        x = layers.DepthwiseConv2D(3, strides, "same", use_bias=False)(x)
        return conv_block(layers.BatchNormalization()(x), width, 1)

    inputs = keras.Input((224, 224, 3))
    x = layers.MaxPooling2D(3, 2, "same")(conv_block(inputs, 24, strides=2))
    for width, blocks in ((58, 4), (116, 8), (232, 4)):
        for strides in (2, *(1,) * (blocks - 1)):
            kept, x = ops.split(x, 2, -1) if strides == 1 else (separable(x, width, 2), x)
            x = layers.Concatenate()([kept, separable(conv_block(x, width, 1), width, strides)])
            size = x.shape[1:3]
            x = layers.Permute((1, 2, 4, 3))(layers.Reshape((*size, 2, width))(x))
            x = layers.Reshape((*size, 2 * width))(x)
    return _classifier(inputs, conv_block(x, 1024, 1), "shufflenet")


def darknet():
    """A YOLO-style detector: leaky relu, residuals after the activation, wide pools."""

    def block(x, filters, size=3, **options):
        return layers.LeakyReLU(0.1)(conv_block(x, filters, size, None, **options))

    inputs = keras.Input((256, 256, 3))
    x, features = block(inputs, 16, strides=2), []
    for width in (32, 64, 128, 256):
        x = block(x, width, strides=2)
        half = block(x, width // 2, 1)
        half += block(block(half, width // 2, 1), width // 2)
        features.append(x := block(layers.Concatenate()([half, block(x, width // 2, 1)]), width, 1))
    pools = [layers.MaxPooling2D(size, 1, "same")(x) for size in (5, 9, 13)]
    coarse = block(layers.Concatenate()([x, *pools]), 256, 1)
    fine = block(layers.Concatenate()([layers.UpSampling2D()(coarse), features[-2]]), 128)
    heads = [layers.Conv2D(75, 1)(level) for level in (coarse, fine)]
    return settled(keras.Model(inputs, heads, name="darknet"))


def generator():
    """DCGAN's generator: transposed convs, from a vector to an image."""
    inputs = keras.Input((128,))
    x = layers.Reshape((4, 4, 512))(layers.Dense(4 * 4 * 512, activation="relu")(inputs))
    for width in (256, 128, 64):
        x = layers.Conv2DTranspose(width, 4, 2, "same", use_bias=False)(x)
        x = layers.ReLU()(layers.BatchNormalization()(x))
    image = layers.Conv2DTranspose(3, 4, 2, "same", activation="tanh")(x)
    return settled(keras.Model(inputs, image, name="generator"))


def mixer():
    """MLP-Mixer: dense layers along each axis in turn, between layer norms."""

    def feed_forward(x, hidden):
        return layers.Dense(x.shape[-1])(layers.Dense(hidden, activation="gelu")(x))

    inputs = keras.Input((224, 224, 3))
    x = layers.Reshape((196, 256))(layers.Conv2D(256, 16, 16)(inputs))
    for _ in range(6):
        by_channel = layers.Permute((2, 1))(layers.LayerNormalization()(x))
        x += layers.Permute((2, 1))(feed_forward(by_channel, 256))
        x += feed_forward(layers.LayerNormalization()(x), 1024)
    outputs = layers.Dense(1000)(layers.GlobalAveragePooling1D()(x))
    return keras.Model(inputs, outputs, name="mixer")


def _classifier(inputs, features, name):
    logits = layers.Dense(1000)(layers.GlobalAveragePooling2D()(features))
    return settled(keras.Model(inputs, logits, name=name))
