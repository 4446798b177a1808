"""Recognizes the layers and `keras.ops` functions that only move elements."""

from typing import Any

import numpy as np
import tensorflow as tf

from kquant.backend.keras_internals import RecordedCall
from kquant.core import Tensor, ops

_WHOLE = slice(None)


def move_of(call: RecordedCall, name: str, x: Tensor, y: Tensor) -> ops.Move | None:
    """The call as a move, if it is one. `name` is its stock class name."""
    operation, axes = call.operation, list(range(len(x.shape)))
    if len(x.shape) < 2 or len(y.shape) < 2:
        return None
    match name:
        case "Reshape" if y.shape.count(None) > 1 and hasattr(operation, "newshape"):
            return _rearrange(call, x, y)
        case "Reshape" | "Flatten" | "ExpandDims" | "Squeeze":
            return ops.Reshape.between(x.shape, y.shape)
        case "Permute":
            return ops.Transpose((0, *operation.dims))
        case "Transpose":
            return ops.Transpose(tuple(axes[axis] for axis in operation.axes or axes[::-1]))
        case "Swapaxes" | "Moveaxis":  # Applied to the shape (0, 1, 2, ...), they give the order.
            return ops.Transpose(tuple(operation.call(tf.zeros(axes)).shape))
        case "Cropping1D" | "Cropping2D":
            ends = np.reshape(operation.cropping, (-1, 2)).tolist()
            return ops.Slice((_WHOLE, *(slice(start, -end or None) for start, end in ends), _WHOLE))
        case "GetItem" if key := _basic_key([*call.args, *call.kwargs.values()][1], len(axes)):
            return ops.Slice(key)
        case "UpSampling1D":
            return ops.Upsample((operation.size,))
        case "UpSampling2D" if operation.interpolation == "nearest":
            return ops.Upsample(tuple(operation.size))
        case "Resizing" | "Resize" if operation.interpolation == "nearest":
            return None if operation.pad_to_aspect_ratio else _nearest_resize(call, x, y)
        case "GetItem" | "Slice" | "Flip" | "Roll" | "Repeat" | "Tile":
            return _rearrange(call, x, y)
    return None


def _basic_key(key: Any, rank: int) -> tuple[slice | int | None, ...] | None:
    """`key` with an entry for every axis; None if it indexes by arrays."""
    entries = list(key) if isinstance(key, tuple) else [key]
    if not all(e is None or e is ... or type(e) in (int, slice) for e in entries):
        return None
    at = entries.index(...) if ... in entries else len(entries)
    rest = rank - sum(entry is not None and entry is not ... for entry in entries)
    return (*entries[:at], *[_WHOLE] * rest, *entries[at + 1 :])


def _nearest_resize(call: RecordedCall, x: Tensor, y: Tensor) -> ops.Move:
    if len(x.shape) == 4 and x.is_static and y.is_static:
        rows, columns = np.divide(np.array(y.shape[1:3]), np.array(x.shape[1:3]))
        if rows == columns and rows.is_integer():
            return ops.Upsample((int(rows), int(columns)))
    return _rearrange(call, x, y)


def _rearrange(call: RecordedCall, x: Tensor, y: Tensor) -> ops.Rearrange:
    def function(value: tf.Tensor) -> tf.Tensor:
        args, kwargs = call.filled(lambda _: value)
        kwargs.pop("training", None)
        return tf.cast(call.operation.call(*args, **kwargs), value.dtype)

    # Move a tensor that holds each element's channel, and see where the channels land.
    shape = [x.shape[0] or 2, *(length or 32 for length in x.shape[1:])]
    try:
        moved = function(tf.broadcast_to(tf.range(shape[-1], dtype=tf.float32), shape)).numpy()
    except (ValueError, tf.errors.OpError):  # The stand-in for an unknown length does not fit.
        return ops.Rearrange(function, None)
    rows = moved.reshape(-1, moved.shape[-1] or 1).astype(int)
    return ops.Rearrange(function, rows[0] if len(rows) and np.all(rows == rows[0]) else None)
