"""Rebuilds a Keras 2 model in Keras 3, call by call."""

from typing import Any

import keras
import tensorflow as tf

from kquant.core import KQuantError, first_line
from kquant.importers import tfmot_wrappers
from kquant.importers.keras2_layers import counterpart
from kquant.importers.keras2_ops import replay
from kquant.importers.structure import constrain


def as_keras3(model: Any) -> Any:
    """A Keras 2 model as a Keras 3 copy; anything else as it is."""
    if not tfmot_wrappers.is_a(model, "tf_keras", "Model"):
        return model
    if tfmot_wrappers.is_quantize_aware(model):
        raise KQuantError(
            "This model is already quantize-aware, from tensorflow-model-optimization. "
            "Call `kquant.from_tfmot(model)`, which keeps its learned ranges."
        )
    return converted(model)


def converted(model: Any) -> keras.Model:
    """The same layers and weights, without tfmot's wrappers. Zeros and clusters are pinned."""
    return _Converter().model(model)


class _Converter:
    def __init__(self) -> None:
        self._layers: dict[int, keras.Layer | None] = {}  # Shared layers stay shared.

    def model(self, old: Any) -> keras.Model:
        if not getattr(old, "_is_graph_network", False):
            raise KQuantError(
                f"The Keras 2 model {old.name!r} is subclassed or not built, so its layers' "
                "connections are unknown. Give it an Input, or port it to Keras 3."
            )
        values: dict[int, Any] = {}
        for x in old.inputs:
            name = tfmot_wrappers.name_of(x.node.layer)
            values[id(x)] = keras.Input(batch_shape=tuple(x.shape), dtype=x.dtype.name, name=name)

        def renewed(nest: Any) -> Any:
            return tf.nest.map_structure(lambda leaf: values.get(id(leaf), leaf), nest)

        for _, nodes in sorted(old._nodes_by_depth.items(), reverse=True):
            for node in nodes:
                if not node.is_input:
                    results = self._call(node, renewed(node.call_args), renewed(node.call_kwargs))
                    outputs = map(id, tf.nest.flatten(node.outputs))
                    values.update(zip(outputs, tf.nest.flatten(results), strict=True))
        inputs, outputs = renewed(old._nested_inputs), renewed(old._nested_outputs)
        return keras.Model(inputs, outputs, name=tfmot_wrappers.name_of(old))

    def _call(self, node: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        old, inner = node.layer, tfmot_wrappers.unwrapped(node.layer)
        if tfmot_wrappers.only_quantizes(old):
            return args[0]
        is_new, is_model = (
            id(old) not in self._layers,
            tfmot_wrappers.is_a(old, "tf_keras", "Model"),
        )
        try:
            if is_new:
                self._layers[id(old)] = self.model(old) if is_model else counterpart(inner)
            if (layer := self._layers[id(old)]) is None:
                return replay(inner, args, kwargs, node.outputs)
            results = layer(*args, **{k: v for k, v in kwargs.items() if v is not None})
            if is_new and not is_model:
                layer.set_weights(tfmot_wrappers.weight_values(old))
                if isinstance(layer, keras.layers.Normalization):  # It caches its weights.
                    layer.finalize_state()
                constrain(layer)
        except (TypeError, ValueError) as error:
            raise KQuantError(
                f"The Keras 2 layer {inner.name!r} ({type(inner).__name__}) does not convert to "
                f"Keras 3: {first_line(error)}. Rebuild the model in Keras 3 and copy its weights."
            ) from error
        return results
