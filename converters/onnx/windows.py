"""Padding, and the attributes of convs and pools."""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from kquant import ops
from kquant.converters.onnx.values import Codes, Label, Real, Value, Writer
from kquant.graph import Shape
from kquant.numerics import Grid


def attributes(window: ops.Window, shape: Shape) -> dict[str, Any]:
    """For an input of this channels-last shape."""
    amounts = window.amounts(shape[1:-1])
    padding = {"auto_pad": "SAME_UPPER"} if amounts is None else {"pads": _flat(amounts)}
    return {"kernel_shape": window.size, "strides": window.strides, **padding}


def transposed_attributes(window: ops.Window) -> dict[str, Any]:
    overhang = np.subtract(window.spans, window.strides)
    cropped = np.maximum(overhang, 0).tolist() if window.padding == "same" else [0] * len(overhang)
    return {
        "strides": window.strides,
        "pads": _flat(tuple((total // 2, total - total // 2) for total in cropped)),
        "output_padding": np.maximum(-overhang, 0).tolist(),
    }


def with_true_zero(x: Codes, grid: Grid) -> Codes:
    """The same codes, labelled so that ONNX's padding is a real zero."""
    assert grid.has_one_zero_point
    return replace(x, label=Label(x.label.scale, int(grid.zero_point[0])))


def pad(out: Writer, x: Value, grid: Grid | None, amounts: ops.Amounts) -> Value:
    """Add real zeros around the spatial axes."""
    edge = (0, 0)
    every_axis = (edge, edge, *amounts) if x.channels_first else (edge, *amounts, edge)
    return _pad(out, x, grid, out.indices(_flat(every_axis)))


def pad_for(out: Writer, x: Codes, grid: Grid, window: ops.Window, shape: Shape) -> Codes:
    """Add a window's padding to a channels-first tensor, whose size may be unknown."""
    if amounts := window.amounts(shape[1:-1]):
        return pad(out, x, grid, amounts)
    one = out.indices(1)
    last = out.add("Sub", out.add("Shape", out.floats(x)), one)
    beyond = out.add("Mod", last, out.indices((1, 1, *window.strides)))
    reach = out.indices(np.subtract((1, 1, *window.spans), 1))
    total = out.add("Max", out.add("Sub", reach, beyond), out.indices(0))
    before = out.add("Div", total, out.indices(2))
    pads = out.add("Concat", before, out.add("Sub", total, before), axis=0)
    return _pad(out, x, grid, pads, out.indices([0, len(grid.scale), *[0] * (x.rank - 2)]))


def _pad(out: Writer, x: Value, grid: Grid | None, pads: str, lengths: str | None = None) -> Value:
    """`lengths` restates the channel count, without which OpenVINO misapplies channel factors."""

    def padded(name: str, *fill: str) -> str:
        name = out.add("Pad", name, pads, *fill)
        return out.add("Reshape", name, lengths) if lengths else name

    if isinstance(x, Codes) and grid:
        if not grid.has_one_zero_point:
            real: Real = _pad(out, out.dequantize(x, grid), None, pads, lengths)
            return cast(Value, out.quantize(real, grid))
        return replace(x, name=padded(x.name, out.constant(grid.zero_point[0], np.uint8)))
    return out.result(padded(out.floats(x)), x)


def _flat(amounts: ops.Amounts) -> list[int]:
    return [int(amount) for side in zip(*amounts, strict=True) for amount in side]
