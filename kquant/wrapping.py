"""Into and out of the quantize-aware form."""

from typing import Any

import keras
import numpy as np

from kquant.bridge import as_keras3, preserving
from kquant.calibration import assume_range, calibrate
from kquant.config import Config
from kquant.copying import copy_model
from kquant.data import peek
from kquant.errors import KQuantError
from kquant.keras_internals import inner_layers, input_name, input_structure
from kquant.layers.steps import StepLayer
from kquant.model import QuantizedModel, require_backend, require_quantized


def quantize_model(
    model: keras.Model, calibration_data: Any = None, *, config: Config | None = None
) -> QuantizedModel:
    """A quantize-aware copy of `model`, which is left untouched.

    Args:
        model: A Sequential, Functional or subclassed Keras model. A Sequential or Functional
            Keras 2 (`tf_keras`) model is converted, and keeps its pruning and clustering.
        calibration_data: If given, the copy is calibrated on it; see `kquant.calibrate`.
        config: What to quantize and how.
    """
    if not isinstance(config, Config | None):
        raise KQuantError(f"`config` must be a kquant.Config; received {type(config).__name__}.")
    model = as_keras3(model)
    _check_model(model)
    config = preserving(model, config or Config())
    source = copy_model(model)
    if (inputs := _declared_inputs(source)) is None:
        example = None
        if calibration_data is not None:
            example, calibration_data = peek(calibration_data)
        inputs = _inferred_inputs(source, example)
    qmodel = QuantizedModel.wrap(source, inputs, config)
    if calibration_data is not None:
        calibrate(qmodel, calibration_data)
    elif config.default_range is not None:
        assume_range(qmodel.simulation, *config.default_range)
    return qmodel


def to_float(qmodel: QuantizedModel) -> keras.Model:
    """The original architecture, with the weights as training has left them."""
    return copy_model(require_quantized(qmodel, "to_float").source)


def _check_model(model: Any) -> None:
    require_backend()
    if not isinstance(model, keras.Model):
        raise KQuantError(
            f"Expected a keras.Model; received {type(model).__name__}. "
            "Load a file with `keras.models.load_model`, or wrap a layer in a model."
        )
    if any(isinstance(layer, StepLayer) for layer in inner_layers(model)):
        raise KQuantError(
            "The model is already quantized. Use `kquant.calibrate` for new ranges, "
            "or `kquant.to_float` to start again."
        )
    if not model.built:
        raise KQuantError(
            "The model is not built, so it has no weights. "
            "Give it a `keras.Input`, or call it on a batch first."
        )


def _declared_inputs(model: keras.Model) -> Any:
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


def _inferred_inputs(model: keras.Model, example: Any) -> Any:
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
