"""The LiteRT (.tflite) export."""

from kquant.converters.litert.emitter import write
from kquant.converters.litert.runner import read

__all__ = ["read", "write"]
