"""Finds the inputs to trace a model on."""

from typing import Any

import keras
import numpy as np

from kquant.backend.keras_internals import inner_layers, input_name, input_structure
from kquant.core import KQuantError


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
