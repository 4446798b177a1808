"""The lowest version of each operator that has what we use, by LiteRT's own rules.

A runtime or a delegate refuses an operator whose version it does not know.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

_INT8 = schema.TensorType.INT8

_WITH_INT8 = {
    **dict.fromkeys(("ADD", "MUL", "MEAN", "MAXIMUM", "MINIMUM", "DEQUANTIZE"), 2),
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D", "RESIZE_BILINEAR"), 2),
    **dict.fromkeys(("GELU", "LEAKY_RELU", "LOGISTIC", "RELU", "RELU6", "SOFTMAX", "TANH"), 2),
    **dict.fromkeys(("CONCATENATION", "DEPTH_TO_SPACE", "GATHER", "MIRROR_PAD", "PACK", "PAD"), 2),
    **dict.fromkeys(("RESIZE_NEAREST_NEIGHBOR", "SLICE", "SPLIT", "SPLIT_V", "STRIDED_SLICE"), 2),
    **dict.fromkeys(("REDUCE_MAX", "TRANSPOSE", "UNPACK"), 2),
    **dict.fromkeys(("BROADCAST_TO", "CONV_2D", "DEPTHWISE_CONV_2D", "REVERSE_V2", "TILE"), 3),
    "FULLY_CONNECTED": 4,
}


def lowest_version(name: str, inputs: Sequence[Any], output: Any, options: Any) -> int:
    x = inputs[0] if inputs else None
    if x is None:
        return 1
    is_int8 = x.type == _INT8
    is_hybrid = not is_int8 and len(inputs) > 1 and getattr(inputs[1], "type", None) == _INT8
    match name:
        case "CONV_2D" if x.shape[-1] != inputs[1].shape[-1]:  # Groups.
            return 6
        case "CONV_2D" if is_hybrid:
            return 5
        case "DEPTHWISE_CONV_2D" if not is_int8:
            return 1 if options.dilationHFactor == options.dilationWFactor == 1 else 2
        case "FULLY_CONNECTED" if is_hybrid:
            return 9
        case "FULLY_CONNECTED" if options.keepNumDims:
            return 5
        case "DEQUANTIZE" if is_int8 and len(x.quantization.scale) > 1:
            return 5
        case "MUL" if is_int8 and np.prod([_scale(each) for each in inputs]) >= _scale(output):
            return 3
        case "PAD" if len(x.shape) > 4:
            return 4
    return _WITH_INT8.get(name, 1) if is_int8 else 1


def _scale(tensor: Any) -> float:
    return float(tensor.quantization.scale[0])
