"""Names activations by what they compute, so that every spelling gives the same graph.

`ReLU(6)`, `tf.nn.relu6` and `clip(x, 0, 6)` are one function, as are "hard_swish" and
`x * relu6(x + 3) / 6`. Each candidate is run on a probe and compared with the known ones.
"""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from kquant.backend import float_ops
from kquant.backend.calls import Call
from kquant.core import Graph, Node, ops
from kquant.tracing.recognize import PureCall

# Dense where activations bend, and far out to find any cap. The last value gives the slope.
_PROBE = np.concatenate([np.linspace(-7, 7, 113), [-1e6, 1e6, -50, 50, -1]]).astype(np.float32)

_LONGEST_SPELLING = 8
"""Tensors further back than this are not tried as an activation's input."""


class NamedActivation(NamedTuple):
    """A tensor is `op` of the tensor `source`."""

    source: str
    op: ops.Activation


def find_activations(graph: Graph, calls: Mapping[Node, Call]) -> dict[str, NamedActivation]:
    """The tensors that are a known activation of an earlier one."""
    # For each tensor: its value on the probe, as a function of each of a few earlier tensors.
    curves: dict[str, dict[str, np.ndarray]] = {}
    found = {}
    for node in graph.nodes:
        if not _may_be_pointwise(graph, node, calls[node]):
            continue
        known = [{**curves.get(tensor, {}), tensor: _PROBE} for tensor in node.inputs]
        sources = [source for source in known[0] if all(source in other for other in known)]
        curves[node.output] = {}
        for source in sources[-_LONGEST_SPELLING:]:
            curve = _run(graph, node, calls[node], [values[source] for values in known])
            if curve is not None:
                curves[node.output][source] = curve
        if match := _best_match(curves[node.output]):
            found[node.output] = match
    return found


def _best_match(curves: Mapping[str, np.ndarray]) -> NamedActivation | None:
    """The earliest source wins, so that relu then minimum is one relu6."""
    for source, curve in curves.items():
        if activation := _identify(curve):
            return NamedActivation(source, activation)
    return None


def _may_be_pointwise(graph: Graph, node: Node, call: Call) -> bool:
    types = {graph.tensors[tensor] for tensor in (*node.inputs, *node.outputs)}
    if len(types) > 1 or len(node.outputs) > 1 or types.pop().dtype != "float32":
        return False
    if isinstance(node.op, ops.Affine):
        factors = node.op.scale, node.op.offset
        return not call.variables and all(f is not None and f.size == 1 for f in factors)
    return isinstance(node.op, ops.Add | ops.Multiply) or isinstance(call, PureCall)


def _run(graph: Graph, node: Node, call: Call, inputs: list[np.ndarray]) -> np.ndarray | None:
    shape = (*(1,) * (len(graph.tensors[node.output].shape) - 1), -1)
    try:
        with keras.StatelessScope():
            (result,) = call([tf.constant(values.reshape(shape)) for values in inputs])
    except Exception:  # User code that needs its real shape is no plain activation.
        return None
    return result.numpy().ravel() if result.shape.num_elements() == _PROBE.size else None


def _identify(curve: np.ndarray) -> ops.Activation | None:
    for name, known in _known_curves().items():
        if np.allclose(curve, known, rtol=1e-5, atol=1e-5):
            return ops.Activation(name)
    slope = float(-curve[-1])
    if 0 < slope < 1 and np.allclose(curve, np.maximum(_PROBE, slope * _PROBE), rtol=1e-5):
        return ops.Activation("leaky_relu", slope)
    return None


@cache
def _known_curves() -> dict[str, np.ndarray]:
    return {name: known(_PROBE).numpy() for name, known in float_ops.ACTIVATIONS.items()}
