"""The ops without a kernel that ONNX has a form for."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import onnx_ir as ir

from kquant.converters.fitting import DeclaredQParams
from kquant.converters.ir import Dequantize, Quantize
from kquant.converters.onnx.values import QTensor, Real, Writer
from kquant.core import Graph, Node, QParams, Shape, ops

_ONE_NODE = {
    "relu": "Relu",
    "hard_swish": "HardSwish",
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "elu": "Elu",
}


def emit(out: Writer, graph: Graph, node: Node, inputs: Sequence[Any]) -> QTensor | Real:
    x, op = inputs[0], node.op
    source, output = graph.tensors[node.input], graph.tensors[node.output]
    match op:
        case Quantize():
            return out.quantize(x, graph.qparams(node.output))
        case Dequantize():
            return out.dequantize(x, graph.qparams(node.input))
        case ops.Affine():
            if source.dtype != "float32":
                x = replace(x, value=out.cast(x.value, np.float32))
            return replace(x.affine(op.scale, op.offset), is_offset_small=False)
        case ops.Activation():
            return out.result(_activation(out, op, out.settled(x)), x)
        case ops.Multiply() if _is_gating(graph, node):
            large, small = _alike(out, inputs if source.shape == output.shape else inputs[::-1])
            return _gated(out, large, small, graph.qparams(graph.readers(node.output)[0].output))
        case ops.Add() | ops.Multiply():
            return _combine(out, op, *_alike(out, inputs))
        case ops.Divide():
            x, divisor = _alike(out, inputs)
            return out.result(out.add("Div", out.settled(x), out.settled(divisor)), x)
        case ops.GlobalMean():  # Factors by channel wait until the tensor is small.
            x = out.laid_out(x, False)  # As the integer convs really write it.
            axes = out.indices(np.arange(1, x.rank - 1))
            # OpenVINO misapplies them after a mean that drops axes itself.
            x = replace(x, value=out.add("ReduceMean", x.value, axes, keepdims=1))
            if op.keepdims:
                return x
            return replace(x, value=out.add("Flatten", x.value), rank=2)
        case ops.Pad():
            spatial = cast(ops.Amounts, op.amounts)
            amounts = ((0, 0), (0, 0), *spatial) if x.channels_first else ((0, 0), *spatial, (0, 0))
            if source.qparams is None:
                return out.result(out.add("Pad", out.floats(x), out.indices(pads(amounts))), x)
            zero = out.constant(source.qparams.zero_point[0], np.uint8)
            return replace(x, value=out.add("Pad", x.value, out.indices(pads(amounts)), zero))
        case ops.Pool():
            x = out.laid_out(x, True)
            kind = "MaxPool" if op.kind == "max" else "AveragePool"
            attributes = window_attributes(op.window, source.shape)
            return out.result(out.add(kind, out.floats(x), **attributes), x)
        case ops.Concat():
            parts = _alike(out, inputs)
            if output.qparams:  # With equal declared qparams, bytes are copied as they are.
                parts = [
                    replace(part, declared=DeclaredQParams.of(output.qparams)) for part in parts
                ]
            axis = 1 if parts[0].channels_first else x.rank - 1
            return out.result(out.add("Concat", *map(out.floats, parts), axis=axis), parts[0])
        case ops.Reshape():
            lengths = out.indices([0 if isinstance(n, ops.Length) else n for n in op.shape])
            return out.reshaped(x, lengths, len(output.shape))
    raise TypeError(f"{op} has no ONNX form")


def window_attributes(window: ops.Window, shape: Shape) -> dict[str, Any]:
    """Of a conv or a pool, for an input of this channels-last shape."""
    amounts = window.amounts(shape[1:-1])
    padding = {"auto_pad": "SAME_UPPER"} if amounts is None else {"pads": pads(amounts)}
    return {"kernel_shape": window.size, "strides": window.strides, **padding}


def pads(amounts: ops.Amounts) -> list[int]:
    return [int(amount) for side in zip(*amounts, strict=True) for amount in side]


def _alike(out: Writer, values: Sequence[Any]) -> list[Any]:
    """In one layout: a conv's, if any of them comes from one."""
    channels_first = any(value.channels_first for value in values)
    return [out.laid_out(value, channels_first) for value in values]


def _combine(out: Writer, op: ops.Add | ops.Multiply, a: Real, b: Real) -> Real:
    """Factors that can wait do, since a Quantize may follow with factors of its own."""
    if isinstance(op, ops.Add):
        # Only a zero point's offset is sure to be small. A mask's would swamp the other term.
        a, b = (x if x.is_offset_small else out.result(out.settled(x), x) for x in (a, b))
        terms = (out.settled(replace(x, offset=np.zeros(1))) for x in (a, b))
        return Real(
            out.add("Add", *terms),
            a.rank,
            a.channels_first,
            offset=a.offset + b.offset,
            is_offset_small=True,
        )
    a, b = (out.result(out.settled(x), x) if x.offset.any() else x for x in (a, b))
    return Real(out.add("Mul", a.value, b.value), a.rank, a.channels_first, a.scale * b.scale)


def _is_gating(graph: Graph, node: Node) -> bool:
    """Whether a product of a large and a small tensor, with the same channels, is only rounded."""
    a, b = (graph.tensors[tensor].shape for tensor in node.inputs)
    is_broadcast = a != b and a[-1] == b[-1] and graph.tensors[node.output].shape in (a, b)
    return is_broadcast and graph.sole_reader(node.output, Quantize) is not None


def _gated(out: Writer, x: Real, gate: Real, qparams: QParams) -> Real:
    """The small `gate` takes the scales of `x` and the result, sparing two passes over `x`."""
    if not x.scale.all():
        x = out.result(out.settled(x), x)
    equalization = qparams.scale.astype(np.float64) / DeclaredQParams.of(qparams).scale
    shifted = out.settled(replace(x, scale=np.ones(1), offset=x.offset / x.scale))
    factor = out.settled(gate.affine(x.scale / equalization, np.zeros(1)))
    return Real(out.add("Mul", shifted, factor), x.rank, x.channels_first, equalization)


def _activation(out: Writer, op: ops.Activation, x: ir.Value) -> ir.Value:
    def times(name: ir.Value, factor: float) -> ir.Value:
        return out.add("Mul", name, out.constant(factor))

    def gated(curve: ir.Value) -> ir.Value:
        return times(out.add("Mul", x, out.add("Add", curve, out.constant(1))), 0.5)

    match op.name:
        case "relu6":
            return out.add("Clip", x, out.constant(0), out.constant(6))
        case "leaky_relu":
            return out.add("LeakyRelu", x, alpha=op.slope)
        case "hard_sigmoid":
            return out.add("HardSigmoid", x, alpha=1 / 6, beta=0.5)
        case "swish":
            return out.add("Mul", x, out.add("Sigmoid", x))
        case "gelu":
            return gated(out.add("Erf", out.add("Div", x, out.constant(math.sqrt(2)))))
        case "gelu_tanh":
            cubic = out.add("Add", x, times(out.add("Pow", x, out.constant(3)), 0.044715))
            return gated(out.add("Tanh", times(cubic, math.sqrt(2 / math.pi))))
    return out.add(_ONE_NODE[op.name], x)
