"""ONNX in QDQ form, for ONNX Runtime and OpenVINO."""

from kquant.converters.onnx.model import write
from kquant.converters.onnx.runtime import read

__all__ = ["read", "write"]
