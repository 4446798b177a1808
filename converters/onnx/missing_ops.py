"""The TensorFlow ops that tf2onnx leaves as they are, or converts wrongly."""

from typing import Any

import numpy as np
import onnx_ir as ir

_NEARLY_LINEAR = 3e-4
"""Closer to zero, x is a better log(1 + x) or exp(x) - 1 than float32 can compute."""


def translate(graph: ir.Graph, node: ir.Node) -> None:
    """Replace `node` with ONNX ops, if it is one of those that we can."""
    made: list[ir.Node] = []

    def add(op: str, *inputs: Any, **attributes: Any) -> ir.Value:
        made.append(ir.node(op, inputs, attributes, name=f"{node.name}/{len(made)}"))
        return made[-1].outputs[0]

    def number(value: float) -> ir.Value:
        return add("CastLike", add("Constant", value_float=value), x)

    x = node.inputs[0] if node.inputs else None
    match node.op_type:
        case "RFFT":  # ONNX's DFT keeps the two parts of a complex number on a last axis.
            signal = add("Unsqueeze", x, add("Constant", value_ints=[-1]))
            add("DFT", signal, add("Squeeze", node.inputs[1]), axis=-2, onesided=1)
        case "Real" | "Imag":
            add("Gather", x, add("Constant", value_int=int(node.op_type == "Imag")), axis=-1)
        case "ComplexAbs":
            add("ReduceL2", x, add("Constant", value_ints=[-1]), keepdims=0)
        case "Log1p" | "Expm1":
            if node.op_type == "Log1p":
                far = add("Log", add("Add", x, number(1.0)))
            else:
                far = add("Sub", add("Exp", x), number(1.0))
            add("Where", add("Less", add("Abs", x), number(_NEARLY_LINEAR)), x, far)
        case "OneHot":  # ONNX counts a negative index from the end, and TensorFlow gives zeros.
            beyond = add("CastLike", node.inputs[1], x)
            indices = add("Where", add("Less", x, number(0.0)), beyond, x)
            add("OneHot", indices, *node.inputs[1:], **node.attributes)
        case _:
            return
    node.outputs[0].type = node.outputs[0].shape = None
    ir.convenience.replace_nodes_and_values(
        graph, node, [node], made, node.outputs, made[-1].outputs
    )


def mend_resize(node: ir.Node) -> None:
    """tf2onnx gives a fixed size as a ratio, and `floor(length * ratio)` can fall one short."""
    for value in node.inputs[2:3]:
        if value is not None and value.const_value is not None:
            ratio = value.const_value.numpy()
            larger = np.nextafter(ratio, np.float32("inf"))
            value.const_value = ir.tensor(np.where(ratio * 1024 % 1 == 0, ratio, larger))
