"""Opens MultiHeadAttention as far as its projections, and no further.

What lies between them cannot be called on symbolic tensors in every version of Keras, and has
no int8 form anyway. So each of those methods is recorded as one call.
"""

import inspect
from collections.abc import Callable
from typing import Any

import keras

from kquant.backend.keras_internals import ATTENTION_METHODS


class AttentionCore(keras.Layer):
    """One call of a method, with all its arguments but the tensors and `training` fixed."""

    def __init__(self, method: Callable[..., Any], arguments: dict[str, Any], name: str) -> None:
        super().__init__(name=name, autocast=False)
        self.supports_masking = True
        self.built = True
        results: list[Any] = []
        self.owner = lambda: method.__self__  # type: ignore[attr-defined]

        def run(tensors: list[Any], training: Any) -> list[Any]:
            dtype = self.owner().compute_dtype
            values = (keras.ops.cast(x, dtype) if "float" in str(x.dtype) else x for x in tensors)
            filled = {key: next(values) if _is_symbolic(v) else v for key, v in arguments.items()}
            result = method(**filled | ({"training": training} if "training" in filled else {}))
            results[:] = [keras.tree.map_structure(lambda y: None if y is None else True, result)]
            return [y for y in keras.tree.flatten(result) if y is not None]

        def nested(outputs: list[Any]) -> Any:
            remaining = iter(outputs)
            return keras.tree.map_structure(lambda found: found and next(remaining), results[0])

        self.run, self.nested = run, nested

    def call(self, tensors: list[Any], training: bool | None = None) -> list[Any]:
        return self.run(tensors, training)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        """Masks arrive as arguments."""


def recorded_methods(block: keras.Layer) -> dict[str, Callable[..., Any]]:
    """Stand-ins for an attention layer's methods, to use while it is called symbolically."""

    def recorder(method: Callable[..., Any], name: str) -> Callable[..., Any]:
        def record(*args: Any, **kwargs: Any) -> Any:
            arguments = inspect.signature(method).bind(*args, **kwargs).arguments
            core = AttentionCore(method, arguments, name)
            tensors = list(filter(_is_symbolic, arguments.values()))
            return core.nested(core(tensors, training=arguments.get("training")))

        return record

    if not isinstance(block, keras.layers.MultiHeadAttention):
        return {}
    return {key: recorder(getattr(block, key), name) for key, name in ATTENTION_METHODS.items()}


def _is_symbolic(value: Any) -> bool:
    return isinstance(value, keras.KerasTensor)
