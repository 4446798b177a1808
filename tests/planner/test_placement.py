"""Data-movement ops run in int8 only if their producer is int8 or all their readers are."""

import pytest
from keras import layers
from support import conv, model_of, round_trip

import kquant

MOVES = {
    "reshape": lambda name: layers.Reshape((-1, 4, 8), name=name),
    "transpose": lambda name: layers.Permute((2, 1, 3), name=name),
    "slice": lambda name: layers.Lambda(lambda x: x[:, 1:, :, :6], name=name),
    "crop": lambda name: layers.Cropping2D(1, name=name),
    "nearest resize": lambda name: layers.UpSampling2D(name=name),
}


def placed(body, path):
    summary = kquant.summary(round_trip(model_of((8, 8, 8), body), path))
    return {row.layer.split("/")[0]: row.precision for row in summary.rows}


def in_float(x):
    return layers.LayerNormalization()(x)


@pytest.mark.parametrize("kind", MOVES)
def test_moves(kind, tmp_path):
    move = MOVES[kind]

    def body(x):
        after_int8 = move("after_int8")(conv(activation="relu")(x))
        before_int8 = move("before_int8")(in_float(x))
        mixed = move("mixed")(in_float(x))
        further_down = layers.Permute((2, 1, 3), name="further_down")(mixed)
        return [
            conv()(in_float(after_int8)),
            conv()(after_int8),
            conv()(before_int8),
            conv()(before_int8),
            in_float(mixed),
            conv()(mixed),
            conv()(further_down),
            move("all_float")(in_float(x)),
        ]

    expected = {
        "after_int8": "int8",
        "before_int8": "int8",
        "mixed": "float",
        "further_down": "int8",
        "all_float": "float",
    }
    assert expected.items() <= placed(body, tmp_path).items()
