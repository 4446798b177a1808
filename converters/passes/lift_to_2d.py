"""One-dimensional convs, pools and pads on codes become two-dimensional ones of height 1."""

from dataclasses import replace
from typing import Any

import tensorflow as tf

from kquant import ops
from kquant.converters.ir import IntLinear
from kquant.graph import Graph, Node, Tensor

_ADD_HEIGHT = ops.Move(lambda x: tf.expand_dims(x, 1), keeps_channels=True, is_reshape=True)
_DROP_HEIGHT = ops.Move(lambda x: tf.squeeze(x, [1]), keeps_channels=True, is_reshape=True)


def lift_to_2d(graph: Graph) -> Graph:
    """Neighbours hand each other the lifted tensor, so only a run's two ends reshape."""
    replacements: dict[Node, list[Node]] = {}
    lifted: dict[str, Tensor] = {}

    def lift(tensor: str) -> str:
        batch, *rest = graph.tensors[tensor].shape
        lifted[f"{tensor}_2d"] = replace(graph.tensors[tensor], shape=(batch, 1, *rest))
        return f"{tensor}_2d"

    for node in graph.nodes:
        source = graph.tensors[node.input]
        op = _lifted_op(node.op) if len(source.shape) == 3 and source.grid else None
        if op is None:
            continue
        new_inputs = [
            tensor for tensor in dict.fromkeys(node.inputs) if f"{tensor}_2d" not in lifted
        ]
        replacements[node] = [
            *(Node(node.name, _ADD_HEIGHT, (tensor,), (lift(tensor),)) for tensor in new_inputs),
            Node(node.name, op, tuple(map(lift, node.inputs)), (lift(node.output),)),
            Node(node.name, _DROP_HEIGHT, (lift(node.output),), node.outputs),
        ]
    return graph.rewritten(replacements, lifted)


def _lifted_op(op: Any) -> Any:
    if isinstance(op, ops.Pad):
        return ops.Pad(((0, 0), *op.amounts))
    if isinstance(op, ops.Pool):
        return replace(op, window=_lifted_window(op.window))
    if isinstance(op, IntLinear) and op.linear.window:
        return op.with_weights(op.weights[None], window=_lifted_window(op.window))
    return None


def _lifted_window(window: ops.Window) -> ops.Window:
    padding: Any = "same" if window.padding == "same" else ((0, 0), *window.padding)
    # On a height of 1 any stride does, and some kernels want the two to be equal.
    return ops.Window((1, *window.size), window.strides * 2, (1, *window.dilations), padding)
