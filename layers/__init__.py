"""Keras layers that simulate int8 arithmetic."""

from kquant.layers.annotate import Annotate
from kquant.layers.quantizers.activations import FakeQuantize

__all__ = ["Annotate", "FakeQuantize"]
