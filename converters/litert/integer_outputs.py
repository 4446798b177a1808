"""Under `integer_io`, redoes in int8 the float operators that lead to an output.

    Softmax(Concat(Reshape(Dequantize(a)), Reshape(Dequantize(b))))
    becomes Softmax(Concat(Reshape(Requantize(a)), Reshape(Requantize(b))))

They come from TensorFlow's converter, so this works on the file and not on the graph.
"""

from copy import copy
from typing import Any

import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema

from kquant.converters import fitting
from kquant.converters.fitting import DeclaredQParams
from kquant.converters.litert import kernels
from kquant.converters.litert.elementwise import FIXED_OUTPUTS
from kquant.converters.litert.flatbuffer import Operator, Value, constant, dims_of
from kquant.converters.litert.lowering import Lowering
from kquant.core import QMID, QParams

Span = tuple[float, float]

_FIXED = {**FIXED_OUTPUTS, "SOFTMAX": FIXED_OUTPUTS["LOGISTIC"]}
_CLIPS = {"RELU": (0, np.inf), "RELU6": (0, 6), "RELU_0_TO_1": (0, 1), "RELU_N1_TO_1": (-1, 1)}
_SELECTING = {"RESHAPE", "TRANSPOSE", "STRIDED_SLICE", "RESIZE_BILINEAR", "MEAN", "MAX_POOL_2D"}
_SELECTING |= {"RESIZE_NEAREST_NEIGHBOR", "CONCATENATION", "MAXIMUM", "MINIMUM", *_CLIPS}
"""Their results lie within the range of their inputs, and so can share those qparams."""


class IntegerOutputs:
    def __init__(self, lowering: Lowering) -> None:
        self._file = lowering.file
        self._producers = {y: op for op in self._file.operators for y in op.outputs}
        self._held = {lowering.reals.get(t): x for t, x in lowering.quantized.items()}

    def qparams(self, y: Any) -> DeclaredQParams | None:
        """For the float tensor `y`; None if nothing is known of its range."""
        if (op := self._producers.get(y)) and op.name in _FIXED:
            return _FIXED[op.name]
        span = self._span(y)
        return span and DeclaredQParams.of(
            fitting.covering((np.array(span[:1]), np.array(span[1:])))
        )

    def _span(self, y: Any) -> Span | None:
        op = self._producers.get(y)
        if y in self._held:
            return _ends(self._held[y].qparams)
        if op and op.name in _FIXED:
            return _ends(_FIXED[op.name].over(1))
        if op is None:
            values = self._file.values_of(y)
            return None if values is None else (values.min(), values.max())
        if op.name not in _SELECTING:
            return None
        spans = [self._span(x) or (-np.inf, np.inf) for x in _floats(op)]
        lows, highs = np.clip(spans, *_CLIPS.get(op.name, (-np.inf, np.inf))).T
        low = lows.max() if op.name == "MAXIMUM" else lows.min()
        high = highs.min() if op.name == "MINIMUM" else highs.max()
        return (low, high) if np.isfinite([low, high]).all() else None

    def quantized(self, y: Any, declared: DeclaredQParams) -> Value:
        """`y` in int8. An operator that has no int8 form stays, and its result is rounded."""
        file, op = self._file, self._producers.get(y)
        result = Value(tf.compat.as_str(y.name), dims_of(y), "int8", declared)
        if x := self._held.get(y):
            result = kernels.requantize(
                file, x, declared.over(len(x.qparams.scale)), declared
            ).value
        elif op is None and (values := file.values_of(y)) is not None:
            qvalues = declared.over(1).quantize(values.ravel()).astype(np.int16) - QMID
            result = constant(result.name, qvalues.reshape(values.shape), "int8")
            result.declare(declared)
        elif op and op.name in _SELECTING:
            self._repeat(op, declared, result)
        elif op and op.name in _FIXED and (source := self.qparams(op.inputs[0])):
            fixed = Value(result.name, result.dims, "int8", _FIXED[op.name])
            self._repeat(op, source, fixed)
            result = fixed if declared == fixed.declared else file.add("QUANTIZE", [fixed], result)
        else:
            return file.add("QUANTIZE", [y], result)
        for reader in file.operators:  # Or the floats would be computed for their shape alone.
            if reader.name == "SHAPE" and reader.inputs[0] is y:
                reader.inputs[0] = result
        return result

    def _repeat(self, op: Operator, source: DeclaredQParams, y: Value) -> None:
        inputs = [self.quantized(x, source) if x in _floats(op) else x for x in op.inputs]
        self._file.operators.append(Operator(op.name, inputs, [y], copy(op.record)))


def _ends(qparams: QParams) -> Span:
    low, high = qparams.limits()
    return low.min(), high.max()


def _floats(op: Operator) -> list[Any]:
    return [x for x in op.inputs if x and x.type == schema.TensorType.FLOAT32]
