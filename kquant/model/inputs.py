"""Finds the inputs to trace a model on, and samples of those that it trains on."""

import inspect
import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kquant.backend.data import Batch
from kquant.backend.keras_internals import inner_layers, input_name, input_structure
from kquant.core import KQuantError
from kquant.exporting.export import read_samples
from kquant.layers.simulation import Simulation


def declared_inputs(model: keras.Model) -> Any:
    def renewed(x: keras.KerasTensor) -> keras.KerasTensor:
        shape = (None, *x.shape[1:]) if _batch_size_is_incidental(model, x) else x.shape
        return keras.Input(batch_shape=shape, dtype=x.dtype, name=input_name(x))

    inputs = input_structure(model)
    return None if inputs is None else keras.tree.map_structure(renewed, inputs)


def _batch_size_is_incidental(model: keras.Model, x: keras.KerasTensor) -> bool:
    """A Sequential model with no `Input` notes the size of the first batch that it was given."""
    is_stateful = any(getattr(layer, "stateful", False) for layer in inner_layers(model))
    if not isinstance(model, keras.Sequential) or x.shape[0] is None or is_stateful:
        return False
    try:
        outputs = model.compute_output_spec(keras.KerasTensor((None, *x.shape[1:]), x.dtype))
    except Exception:  # The user's own layers may need the size.
        return False
    return all(y.shape[:1] == (None,) for y in keras.tree.flatten(outputs))


def inferred_inputs(model: keras.Model, example: Any) -> Any:
    """A subclassed model remembers its inputs' shapes, but only data tells their dtypes."""
    shapes = (model.get_build_config() or {}).get("input_shape")
    if shapes is None and example is None:
        raise KQuantError(
            "The shapes of this subclassed model's inputs are unknown. "
            "Call it on a batch first, or pass `calibration_data`."
        )
    if shapes is None:
        shapes = keras.tree.map_structure(np.shape, example)
    inputs = keras.tree.map_shape_structure(lambda s: keras.KerasTensor((None, *s[1:])), shapes)
    paths, specs = zip(*keras.tree.flatten_with_path(inputs), strict=True)
    leaves = keras.tree.flatten(example)
    dtypes = [np.asarray(leaf).dtype.name for leaf in leaves[: len(specs)]]
    if example is None or (len(specs) > 1 and len(leaves) != len(specs)):
        dtypes = ["float32"] * len(specs)

    def build(dtypes: list[str]) -> Any:
        flat = [
            keras.Input(batch_shape=spec.shape, dtype=dtype, name=_name_at(path))
            for path, spec, dtype in zip(paths, specs, dtypes, strict=True)
        ]
        return keras.tree.pack_sequence_as(inputs, flat)

    # Whole numbers may be tokens, or pixels for a model that only takes floats.
    as_given = build(
        [dtype if dtype in ("int32", "int64", "bool") else "float32" for dtype in dtypes]
    )
    try:
        model.compute_output_spec(as_given)
    except Exception:
        return build(["float32"] * len(specs))
    return as_given


def _name_at(path: tuple[Any, ...]) -> str:
    is_keyed = bool(path) and isinstance(path[0], str)
    return "_".join(map(str, path if is_keyed else ("input", *path)))


def training_samples(x: Any, simulation: Simulation) -> tuple[Any, Callable[[], Batch | None]]:
    """`x` for `fit` to read, and a function that gives a few of its samples, if it can."""

    def read(data: Any) -> Batch | None:
        with suppress(Exception):  # `fit` takes more kinds of data than the check does.
            return read_samples(data, simulation)
        return None

    if isinstance(x, tf.data.Dataset | keras.utils.PyDataset):  # Reading now would move its order.
        return x, cache(partial(read, x))
    if inspect.isgenerator(x):
        first = list(itertools.islice(x, 1))
        samples = read(iter(first))
        return (element for element in itertools.chain(first, x)), lambda: samples
    samples = None if isinstance(x, Iterator) else read(x)
    return x, lambda: samples
