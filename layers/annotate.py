"""A rule written in model-building code."""

from typing import Any

import keras

from kquant.core import KQuantError, Rule


@keras.saving.register_keras_serializable("kquant")
class Annotate(keras.layers.Wrapper):
    """Gives `layer` its own settings, ahead of any rule. In a float model it only calls `layer`.

    Args:
        layer: A layer, a block or a nested model.
        mode, weight_bits, per_channel: As in `kquant.Rule`.
    """

    def __init__(
        self,
        layer: keras.Layer,
        mode: str | None = None,
        weight_bits: int | None = None,
        per_channel: bool | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(layer, keras.Layer):
            raise KQuantError(
                f"Annotate wraps a Keras layer; received {layer!r}. "
                "Write Annotate(Dense(10), mode='float')(x)."
            )
        super().__init__(layer, **{"name": f"annotated_{layer.name}", **kwargs})
        self.rule = Rule("*", mode, weight_bits, per_channel)
        self.supports_masking = True

    def build(self, input_shape: Any = None) -> None:
        """The wrapped layer builds itself when called, from all of its arguments."""

    def call(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return self.layer(inputs, *args, **kwargs)

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        outputs = self.layer(*args, **kwargs)
        return keras.tree.map_structure(lambda y: keras.KerasTensor(y.shape, y.dtype), outputs)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        masks = self.layer.supports_masking
        return self.layer.compute_mask(inputs, previous_mask) if masks else None

    def get_config(self) -> dict[str, Any]:
        settings = {name: value for name, value in vars(self.rule).items() if name != "match"}
        return {**super().get_config(), **settings}
