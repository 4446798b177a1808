"""Moves are traced as data that computes what the layer does, and knows where channels go."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from kquant.tracing import Judge, trace

MOVES = {
    "Reshape": [layers.Flatten(), layers.Reshape((-1, 2)), lambda x: ops.expand_dims(x, 1)],
    "Transpose": [
        layers.Permute((2, 1, 3)),
        lambda x: ops.swapaxes(x, 1, -1),
        lambda x: ops.moveaxis(x, 1, 2),
    ],
    "Slice": [
        layers.Cropping2D((1, 0)),
        lambda x: x[..., 1:],
        lambda x: x[:, 0],
        lambda x: x[..., 2, None],
        lambda x: x[:, None, :, ::-1],
        lambda x: x[..., 1],
    ],
    "Upsample": [layers.UpSampling2D((2, 3))],
    "Rearrange": [
        lambda x: ops.roll(x, 1, -1),
        lambda x: ops.tile(x, (1, 2, 1, 2)),
        layers.Resizing(5, 7, "nearest"),
    ],
}


@pytest.mark.parametrize("size", [(3, 6), (None, None)], ids=["fixed", "unknown"])
@pytest.mark.parametrize(
    ("kind", "move"), [(k, move) for k, moves in MOVES.items() for move in moves]
)
def test_move(kind, move, size):
    inputs = keras.Input((*size, 4))
    model = keras.Model(inputs, move(inputs))
    traced, _ = trace(model, keras.Input((*size, 4)), Judge())
    (node,) = traced.graph.nodes
    assert type(node.op).__name__ == kind
    x = np.arange(2 * 3 * 6 * 4, dtype="float32").reshape(2, 3, 6, 4)
    (y,) = traced.run([ops.convert_to_tensor(x)])
    np.testing.assert_array_equal(y, model(x))
    sources = node.op.channel_sources(inputs.shape, model.output_shape)
    assert sources is None or np.all(y.numpy() % 4 == sources)
