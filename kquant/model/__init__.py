"""The quantize-aware Keras model: how it is made, trained and stored."""

from kquant.model.model import QuantizedModel

__all__ = ["QuantizedModel"]
