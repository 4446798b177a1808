"""Sums, products and activations in int8, on tensors whose qparams differ by channel."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import ArrayLike

from kquant.backend import float_ops
from kquant.converters import fitting
from kquant.converters.fitting import ADD_RATIOS, DeclaredQParams
from kquant.converters.litert import kernels
from kquant.converters.litert.flatbuffer import File, Value, constant
from kquant.converters.litert.kernels import QTensor
from kquant.core import QMAX, QMID, QParams, Range, ops

GATES = {"swish": ops.Activation("sigmoid"), "hard_swish": ops.Activation("hard_sigmoid")}
"""These are `x * gate(x)`, and only the gate needs its input on one scale."""

FIXED_OUTPUTS = {"LOGISTIC": DeclaredQParams(1 / 256, 0), "TANH": DeclaredQParams(1 / 128, QMID)}

_TABLES = {"sigmoid": "LOGISTIC", "tanh": "TANH", "elu": "ELU", "gelu": "GELU", "gelu_tanh": "GELU"}
_FLAT_BEYOND = {"sigmoid": 6.25, "tanh": 3.125}
"""Further from zero than this, the int8 output no longer changes."""

_SHUT_BELOW = {"swish": -_FLAT_BEYOND["sigmoid"], "hard_swish": -3.0}

_MUL_RATIOS = (2.0**-15, 2.0**7)
"""Limits on the input scales over the output scale. XNNPACK's limits are a factor of two wider."""

# The next three were tuned on EfficientNet and MobileNetV3, with benchmarks/accuracy.py.

_TYPICAL_INPUT = 1.2
"""The size of a swish's input where its gate is half open. It scales the gate's rounding error."""

_TYPICAL_QVALUE = 40
"""The same for a squeeze-excite product: its input's size, in quantization steps."""

_WORTH_A_PASS = 1.1
"""How much coarser the scales may be, if that spares a pass over the tensor."""


def add(
    file: File,
    x: QTensor,
    span: Range,
    make: Callable[[QParams, DeclaredQParams], QTensor],
    y: Value,
    qparams: QParams,
) -> QTensor:
    """`x` plus a tensor in the range `span`, which `make` writes with the qparams it is given."""
    ratio = float(x.qparams.scale[0] / qparams.scale[0])
    if not (fitting.is_proportional(x.qparams.scale, qparams.scale) and _within(ratio, ADD_RATIOS)):
        low, high = x.qparams.limits()
        ratio = float(np.clip(((high - low) / qparams.scale).max() / QMAX, *ADD_RATIOS))
        x = kernels.requantize(file, x, QParams.of(qparams.scale * ratio, x.qparams.zero_point))
    true, declared, total = fitting.addend(x.qparams, x.declared, span, qparams)
    y.declare(total)
    file.add("ADD", [x.value, make(true, declared).value], y, schema.AddOptionsT())
    return QTensor(y, qparams)


def _within(ratio: float, limits: tuple[float, float]) -> bool:
    return limits[0] <= ratio <= limits[1]


def multiply(file: File, a: QTensor, b: QTensor, y: Value, span: Range) -> QTensor:
    """The product, which lies in `span`. Its scales are proportional to the factors' product."""
    a, b = kernels.with_true_zero(file, a), kernels.with_true_zero(file, b)
    equalization = a.qparams.scale.astype(np.float64) * b.qparams.scale
    corners = [p * q for p in a.qparams.limits() for q in b.qparams.limits()]
    limits = np.min(corners, 0), np.max(corners, 0)
    qparams = fitting.covering((np.clip(span[0], *limits), np.clip(span[1], *limits)), equalization)
    ratio = float(np.clip(equalization[0] / qparams.scale[0], *_MUL_RATIOS))
    y.declare(
        DeclaredQParams(a.declared.scale * b.declared.scale / ratio, int(qparams.zero_point[0]))
    )
    file.add("MUL", [a.value, b.value], y, schema.MulOptionsT())
    return QTensor(y, QParams.of(equalization / ratio, qparams.zero_point))


def gated(
    file: File, x: QTensor, gate: QTensor, gate_span: Range, y: Value, qparams: QParams
) -> QTensor:
    """`x` times a small tensor in `gate_span`, with scales proportional to those of `qparams`.

    The gate is requantized by channel so that the product has those proportions. If one channel's
    gate is always nearly shut, that would leave the others few levels. That channel's product is
    then left coarser, and is requantized afterwards.
    """
    x, span = kernels.with_true_zero(file, x), qparams.limits()
    target = fitting.covering(span, qparams.scale)
    equalization = target.scale / x.qparams.scale
    folded = fitting.covering(gate_span, equalization)
    # Candidates: ever finer scales for the gate, as far as each channel's range allows.
    finest = fitting.covering(
        gate_span, np.maximum(fitting.per_channel(gate_span).scale, 1e-6)
    ).scale
    scales = np.maximum(folded.scale / np.geomspace(1, 128, 29)[:, None], finest)
    # The gate's rounding error, as a multiple of `x` and in quantization steps of the product.
    errors = scales / equalization
    coarseness = errors / errors.min(1, keepdims=True)
    noises = np.mean(coarseness**2 + (_TYPICAL_QVALUE * errors) ** 2, 1)
    if noises[0] > _WORTH_A_PASS**2 * noises.min():
        folded = fitting.covering(gate_span, scales[noises.argmin()])
    if not fitting.is_proportional(gate.qparams.scale, folded.scale):
        gate = kernels.requantize(file, gate, folded)
    result = multiply(file, x, gate, y, span)
    if fitting.is_proportional(result.qparams.scale, qparams.scale):
        return result
    # Most channels keep their scales, and so are not rounded again.
    scale = qparams.scale * (result.qparams.scale / qparams.scale).min()
    zero_point = np.clip(np.rint(-span[0] / scale), 0, QMAX)
    return kernels.requantize(file, result, QParams.of(scale, zero_point))


def input_qparams(op: ops.Activation, qparams: QParams) -> QParams | None:
    """What `op` needs for an input that fits `qparams`; None if int8 would lose too much."""
    channels = len(qparams.scale)
    if op.is_clip:
        return fitting.clipping(qparams, op.live_range[1])
    if op.name == "hard_sigmoid":  # Saturation computes it.
        return QParams.of(np.full(channels, 6 / QMAX), QMAX / 2)
    if op.name in _FLAT_BEYOND:
        end = _FLAT_BEYOND[op.name]
        # Fitted once, so that what a conv wrote for this table is not rounded again.
        is_fitted = fitting.is_per_tensor(qparams) and qparams.scale[0] * (QMAX // 2 - 1) <= end
        return qparams if is_fitted else fitting.covering(qparams.limits(-end, end))
    if op.name in GATES and not fitting.has_one_zero_point(qparams):  # MUL takes one zero point.
        span = qparams.limits(_SHUT_BELOW[op.name])
        flat, centred = fitting.covering(span), fitting.with_one_zero_point(span)
        is_fine = fitting.coarseness(flat, qparams) <= _WORTH_A_PASS * fitting.coarseness(
            centred, qparams
        )
        return flat if is_fine else centred
    if op.name in GATES or op.name == "leaky_relu":
        return (
            qparams
            if fitting.has_one_zero_point(qparams)
            else fitting.with_one_zero_point(qparams.limits())
        )
    table = fitting.covering(qparams.limits())
    return table if table.scale[0] <= kernels.COARSEST * np.median(qparams.scale) else None


def activation(file: File, op: ops.Activation, x: QTensor, qparams: QParams) -> QTensor | None:
    """`op` of `x`, whose result fits `qparams`. It comes back with qparams that suit `op`."""
    source = input_qparams(op, qparams if op.is_clip else x.qparams)
    if source is None:
        return None
    if op.is_clip:
        return kernels.requantize(file, x, source)
    if op.name == "hard_sigmoid":
        x = kernels.requantize(file, x, source, DeclaredQParams(1 / QMAX, 0))
        return QTensor(x.value, x.declared.over(len(source.scale)))
    low, high = np.clip(image(op, source), *qparams.limits())
    y, span = Value(x.value.name, x.shape, "int8"), (low, high)
    if op.name in GATES:
        gate = _graded(file, _gate(file, GATES[op.name], x), op, source, span, qparams)
        return multiply(file, kernels.requantize(file, x, source), gate, y, span)
    x = kernels.requantize(file, x, source, DeclaredQParams.of(source))
    options: Any = None
    if op.name == "leaky_relu":  # It commutes with the equalization.
        name, options = "LEAKY_RELU", schema.LeakyReluOptionsT(op.slope)
        result = fitting.covering(span, source.scale)
    elif (name := _TABLES[op.name]) in FIXED_OUTPUTS:
        result = FIXED_OUTPUTS[name].over(len(source.scale))
    else:
        result = fitting.covering(span)
    if name == "GELU":
        options = gelu_options(op)
    y.declare(DeclaredQParams.of(result))
    return QTensor(file.add(name, [x.value], y, options), result)


def gelu_options(op: ops.Activation) -> Any:
    return schema.GeluOptionsT(approximate=op.name == "gelu_tanh")


def _gate(file: File, op: ops.Activation, x: QTensor) -> QTensor:
    """Where `x` has one scale, operators on it alone, which XNNPACK merges into one table."""
    is_declared = fitting.is_same(x.qparams, x.declared.over(1))
    if not (is_declared and _within(x.declared.scale * QMAX / 6, ADD_RATIOS)):
        result = activation(file, op, x, QParams.of(np.full_like(x.qparams.scale, 1 / QMAX), 0))
        assert result is not None
        return result
    if op.name == "sigmoid":
        declared = FIXED_OUTPUTS["LOGISTIC"]
        y = Value(x.value.name, x.shape, "int8", declared)
        return QTensor(file.add("LOGISTIC", [x.value], y), declared.over(len(x.qparams.scale)))
    three = constant("three", [QMID - 1], "int8", [3 / (QMID - 1)])
    # Saturation is the relu6.
    y = Value(x.value.name, x.shape, "int8", DeclaredQParams(6 / QMAX, 0))
    file.add("ADD", [x.value, three], y, schema.AddOptionsT())
    return QTensor(y, DeclaredQParams(1 / QMAX, 0).over(len(x.qparams.scale)))


def _graded(
    file: File, gate: QTensor, op: ops.Activation, source: QParams, span: Range, qparams: QParams
) -> QTensor:
    """`gate` with as many levels in each channel as make the product about as fine as `qparams`.

    A product's scale is the product of its factors' scales. A channel that is mostly negative has
    a wide input and a narrow result, so it needs many levels. A wide result does with few.
    """
    low, high = source.limits()
    typical = np.minimum(np.maximum(-low, high) / 2, _TYPICAL_INPUT)

    def noise(scales: np.ndarray, levels: ArrayLike) -> np.ndarray:
        return np.mean((scales**2 + np.square(typical / levels)) / qparams.scale**2, -1)

    most = QMAX / np.maximum(image(GATES[op.name], source)[1], 1 / QMAX)
    # For each of MUL's multipliers, the scales of a product with a gate of one level.
    whole = np.geomspace(4, 512, 64)[:, None] * source.scale
    finest = fitting.with_one_zero_point(span).scale
    levels = np.floor(np.clip(whole / finest, 1, most))  # Whole, so that open is exactly 1.
    noises = noise(whole / levels, levels)
    if noise(fitting.covering(span, source.scale).scale, QMAX) <= _WORTH_A_PASS**2 * noises.min():
        return gate
    return kernels.requantize(file, gate, QParams.of(1 / levels[noises.argmin()], 0))


def image(op: ops.Activation, source: QParams) -> Range:
    """The range of `op` over every level of `source`."""
    qvalues = np.arange(QMAX + 1)[:, None]
    (values,) = float_ops.evaluate(op, [tf.constant(source.dequantize(qvalues))])
    return np.min(values, 0), np.max(values, 0)
