"""Seeded random layer graphs: fan-out, skips, concats, pads and several outputs."""

import random
import tempfile

import keras
from keras import layers, ops
from models import samples

import kquant
from support import (
    assert_close,
    assert_groups_match_reference,
    assert_nodes_match_reference,
    integer_graph,
    quantized,
    randomized,
    reference,
)


def random_model(seed):
    keras.utils.set_random_seed(seed)
    rng = random.Random(seed)
    inputs = keras.Input((rng.randint(6, 12), rng.randint(6, 12), rng.choice([1, 3, 4, 8])))
    tensors = grown(rng, inputs, BLOCKS, rng.randint(3, 9))
    outputs = [tensors[-1], *rng.sample(tensors[1:-1], rng.randint(0, 2))]
    if rng.random() < 0.4:
        flat = rng.choice([layers.Flatten, layers.GlobalAveragePooling2D])()(outputs[0])
        outputs[0] = layers.Dense(5, activation=rng.choice([None, "relu", "gelu"]))(flat)
    return randomized(keras.Model(inputs, outputs))


def grown(rng, first, blocks, count):
    """`first`, and `count` tensors that `blocks` make, each from one of the latest."""
    tensors = [first]
    for _ in range(count):
        x = rng.choice(tensors[-3:])
        tensors.append(rng.choice(blocks)(rng, x, tensors))
    return tensors


def _finish(rng, x):
    activation = rng.choice([None, None, "relu", "relu", "relu6", "swish", "hard_swish"])
    return layers.Activation(activation)(x) if activation else x


def _linear(rng, x, filters=None, keeps_size=False):
    size = rng.choice([1, 1, 2, 3, (1, 3)])
    stride = 1 if keeps_size or min(x.shape[1:3]) < 4 else rng.choice([1, 1, 2])
    options = {
        "strides": stride,
        "dilation_rate": rng.choice([1, 1, 2]) if stride == 1 else 1,
        "padding": "same" if keeps_size or min(x.shape[1:3]) < 6 else rng.choice(["same", "valid"]),
        "use_bias": rng.random() < 0.7,
    }
    if rng.random() < 0.25 and filters in (None, x.shape[-1]):
        multiplier = 1 if filters or x.shape[-1] > 16 else rng.choice([1, 2])
        x = layers.DepthwiseConv2D(size, depth_multiplier=multiplier, **options)(x)
    else:
        filters = filters or rng.choice([4, 8, 16])
        groups = 2 if rng.random() < 0.1 and x.shape[-1] % 2 == filters % 2 == 0 else 1
        x = layers.Conv2D(filters, size, groups=groups, **options)(x)
    return layers.BatchNormalization()(x) if rng.random() < 0.5 else x


def _conv(rng, x, _):
    return _finish(rng, _linear(rng, x))


def _residual(rng, x, tensors):
    skip = rng.choice([t for t in tensors if t.shape[1:3] == x.shape[1:3]])
    sides = [_linear(rng, x, skip.shape[-1], keeps_size=True), skip]
    return _finish(rng, layers.Add()(rng.sample(sides, 2)))


def _combine(rng, x, tensors):
    other = rng.choice([t for t in tensors if t.shape == x.shape])
    return _finish(rng, rng.choice([layers.Add, layers.Add, layers.Multiply])()([x, other]))


def _concat(rng, x, tensors):
    alike = [t for t in tensors if t.shape[1:3] == x.shape[1:3]]
    return layers.Concatenate()([x, *rng.choices(alike, k=rng.randint(1, 2))])


def _pad(rng, x, _):
    return layers.ZeroPadding2D([[rng.randint(0, 2) for _ in "ab"] for _ in "hw"])(x)


def _pool(rng, x, _):
    pool = rng.choice([layers.MaxPooling2D, layers.AveragePooling2D])
    padding = "same" if min(x.shape[1:3]) < 4 else rng.choice(["same", "valid"])
    return pool(rng.choice([2, 3]), rng.choice([1, 2]), padding)(x)


def _move(rng, x, _):
    moves = [layers.Permute((2, 1, 3)), layers.Dropout(0.2), lambda x: ops.flip(x, -1)]
    if max(x.shape[1:3]) < 9:
        padding = rng.choice(["same", "valid"])
        moves.append(layers.UpSampling2D(interpolation=rng.choice(["nearest", "bilinear"])))
        moves.append(layers.Conv2DTranspose(4, rng.randint(1, 4), rng.randint(1, 3), padding))
    return rng.choice(moves)(x)


def _norm(rng, x, _):
    return _finish(rng, layers.BatchNormalization()(x))


BLOCKS = [_conv, _conv, _conv, _residual, _residual, _combine, _concat, _pad, _pool, _move, _norm]


def check(seed):
    """Export one random model, and hold the file and the simulation to the reference."""
    model = random_model(seed)
    x = samples(model, 16, seed)
    qmodel = quantized(model, x, target=["onednn", "onednn", "onednn", "onnx"][seed % 4])
    graph = integer_graph(qmodel)
    values = reference.run(graph, [x])
    for engine in ("onednn", "xla"):
        with tempfile.TemporaryDirectory() as folder:
            qmodel.export(f"{folder}/model.pb", engine=engine)
            actual = kquant.load(f"{folder}/model.pb")(x)
        assert_close([values[tensor] for tensor in graph.outputs], actual, 25)
        assert_close(model(x), actual, 12)
        assert_nodes_match_reference(graph, [x[:2]], engine)
    if qmodel.simulation.config.target == "onednn":
        assert_groups_match_reference(qmodel, [x[:2]])
