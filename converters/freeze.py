"""Turns a simulation into the integer graph: NumPy arrays, and no Keras variables."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kquant import float_ops, ops
from kquant.converters.ir import Dequantize, IntLinear, Quantize
from kquant.errors import KQuantError
from kquant.graph import Graph, Node, Tensor
from kquant.layers.calls import AffineCall, Call
from kquant.layers.group import QuantizedGroup
from kquant.layers.simulation import Simulation
from kquant.layers.steps import StepLayer
from kquant.numerics import MIDDLE_CODE, Grid
from kquant.planner.chains import Chain


def freeze(simulation: Simulation, waive: bool = False) -> Graph:
    """Carry out the plan, step by step. Groups arrive with their batch norms folded.

    Args:
        waive: Skip the roundings that the cost rule waives. Only oneDNN exports do.
    """
    freezer = _Freezer(simulation, waive)
    for tensor, seen in zip(simulation.graph.inputs, simulation.input_ranges, strict=True):
        declared = freezer.tensors[tensor]
        if seen.has_seen_data and not declared.is_static:
            usual = (declared.shape[0], *map(int, seen.seen_shape.numpy()[1:]))
            freezer.tensors[tensor] = replace(declared, usual_shape=usual)
        freezer.define(tensor, tensor)
    for step, layer in simulation.steps:
        if isinstance(layer, QuantizedGroup):
            freezer.group(layer)
        elif step.mode == "static" and layer.contents.inputs[0] in freezer.codes:
            freezer.on_codes(layer.contents.nodes[0])
        else:
            freezer.in_float(layer)
    outputs = tuple(map(freezer.real, simulation.graph.outputs))
    graph = Graph(tuple(freezer.nodes), freezer.tensors, simulation.graph.inputs, outputs)
    return graph.rewritten({})


class _Freezer:
    """`floats` and `codes` map a traced tensor to its forms in the integer graph."""

    def __init__(self, simulation: Simulation, waive: bool) -> None:
        self.simulation, self.waive = simulation, waive
        self.traced = simulation.graph.tensors
        self.tensors = {tensor: self.traced[tensor] for tensor in simulation.graph.inputs}
        self.nodes: list[Node] = []
        self.floats: dict[str, str] = {}
        self.codes: dict[str, str] = {}
        self.states: dict[int, tf.Variable] = {}

    def add(self, name: str, op: Any, inputs: Sequence[str], *types: Tensor) -> str:
        """Append a node and return its first output."""
        outputs = tuple(f"n{len(self.nodes)}_{index}" for index in range(len(types)))
        self.tensors.update(zip(outputs, types, strict=True))
        self.nodes.append(Node(name, op, tuple(inputs), outputs))
        return outputs[0]

    def add_codes(self, name: str, op: Any, inputs: Sequence[str], tensor: str) -> None:
        """Append the node that makes a traced tensor's codes."""
        codes = self.codes[tensor] = f"{tensor}_codes"
        grid = self.simulation.grids.grid(tensor)
        self.tensors[codes] = Tensor(self.traced[tensor].shape, "uint8", grid)
        self.nodes.append(Node(name, op, tuple(inputs), (codes,)))

    def role(self, tensor: str) -> str | None:
        quantizer = self.simulation.quantizers.get(tensor)
        if quantizer is None:
            return None
        return "observed" if self.waive and quantizer.site.waived else quantizer.site.role

    def real(self, tensor: str) -> str:
        if tensor in self.floats:
            return self.floats[tensor]
        return self.add("dequantize", Dequantize(), [self.codes[tensor]], self.traced[tensor])

    def define(self, tensor: str, value: str) -> None:
        """Record a traced tensor's float value, and quantize it if it is a site."""
        quantizer = self.simulation.quantizers.get(tensor)
        if self.role(tensor) != "stored":
            self.floats[tensor] = value
        if quantizer is None:
            return
        self.tensors[value] = replace(self.tensors[value], observed=quantizer.grid())
        if self.role(tensor) == "observed":
            return
        if quantizer.shift is not None:
            shift = ops.Affine(np.ones(1, np.float32), quantizer.shift)
            value = self.add(quantizer.name, shift, [value], self.traced[tensor])
        self.add_codes(quantizer.name, Quantize(), [value], tensor)

    def on_codes(self, node: Node) -> None:
        inputs = [self.codes[tensor] for tensor in node.inputs]
        if isinstance(node.op, ops.Identity):
            self.codes[node.output] = inputs[0]
        else:
            self.add_codes(node.name, node.op, inputs, node.output)

    def in_float(self, layer: StepLayer) -> None:
        (node,), (call,) = layer.contents.nodes, layer.contents.calls
        inputs = [self.real(tensor) for tensor in node.inputs]
        if isinstance(node.op, ops.Identity):
            self.define(node.output, inputs[0])
            return
        self.add(node.name, _frozen_op(node.name, call, self.states), inputs, *layer.contents.types)
        for tensor, value in zip(node.outputs, self.nodes[-1].outputs, strict=True):
            self.define(tensor, value)

    def group(self, group: QuantizedGroup) -> None:
        chain = Chain.of(group.contents.nodes)
        name, output, op = chain.head.name, self.traced[chain.output], _int_linear(group)
        if group.mode == "weights_only":
            self.define(chain.output, self.add(name, op, [self.real(chain.head.input)], output))
            return
        if group.mode == "dynamic":
            self.define(chain.output, self._dynamic(name, op, chain.head.input, output))
            return
        if chain.head.input in self.codes:
            inputs = [self.codes[tensor] for tensor in group.contents.inputs]
        else:
            inputs = [self.real(chain.head.input)]
            op = replace(op, input_scale=group.input_fold().numpy())
        op = replace(
            op, relu=chain.clip is not None, partial=group.partial and group.partial.grid()
        )
        if self.role(chain.output) == "stored":
            self.add_codes(name, op, inputs, chain.output)
            return
        value = self.add(name, op, inputs, output)
        if chain.clip and chain.clip.name == "relu6":
            value = self.add(chain.nodes[-1].name, chain.clip, [value], output)
        self.define(chain.output, value)

    def _dynamic(self, name: str, op: IntLinear, tensor: str, output: Tensor) -> str:
        """Scale each sample to fit a constant grid, and scale the result back."""
        x, source = self.real(tensor), self.traced[tensor]
        by_row, bias = op.linear.kind == "dense", op.bias
        kept = source.shape[:-1] if by_row else source.shape[:1]
        scale_type = Tensor((*kept, *(1,) * (len(source.shape) - len(kept))))

        def light(function: Callable[..., tf.Tensor]) -> ops.Opaque:
            return ops.Opaque("dynamic range", True, lambda *values: [function(*values)])

        scale = self.add(name, light(lambda x: float_ops.dynamic_scale(x, by_row)), [x], scale_type)
        fitted = self.add(name, light(tf.divide), [x, scale], source)
        grid = Grid.of(np.ones(source.channels), MIDDLE_CODE)
        codes = self.add(name, Quantize(), [fitted], Tensor(source.shape, "uint8", grid))
        sums = self.add(name, replace(op, bias=np.zeros_like(bias)), [codes], output)
        return self.add(name, light(lambda y, scale: y * scale + bias), [sums, scale], output)


def _int_linear(group: QuantizedGroup) -> IntLinear:
    codes, scale, bias = (value.numpy() for value in group.integer_form())
    _check_finite(group.contents.nodes[0].name, codes, scale, bias)
    return IntLinear.of(group.linear.op, codes, scale, bias)


def _frozen_op(name: str, call: Call, copies: dict[int, tf.Variable]) -> Any:
    """`copies` has the export's own variable for each recurrent state, which calls may share."""
    if isinstance(call, AffineCall):
        scale, offset = (factor.numpy() for factor in call.factors())
        _check_finite(name, scale, offset)
        return ops.Affine(scale, offset)
    if type(call) is Call:
        return call.op
    weights = [(variable, variable.numpy()) for variable in call.variables]
    _check_finite(name, *(value for _, value in weights if value.dtype.kind == "f"))
    held = tf.train.TrackableView(call.layer).descendants() if call.layer is not None else []
    tables = [x for x in held if isinstance(x, tf.saved_model.experimental.TrackableResource)]
    stateful = [x for x in held if isinstance(x, keras.layers.RNN) and x.stateful]
    states = keras.tree.flatten([list(layer.states) for layer in stateful])
    carried = [copies.setdefault(id(state), tf.Variable(state.numpy())) for state in states]

    def function(*inputs: tf.Tensor) -> list[tf.Tensor]:
        current = zip(states, map(tf.convert_to_tensor, carried), strict=True)
        with keras.StatelessScope([*weights, *current]) as scope:
            outputs = call(inputs)
        for variable, state in zip(carried, states, strict=True):
            variable.assign(scope.get_current_value(state))
        return outputs

    op = call.op if isinstance(call.op, ops.Opaque) else ops.Opaque("kept in float")
    return replace(op, function=function, has_weights=bool(weights), resources=(*tables, *carried))


def _check_finite(name: str, *arrays: np.ndarray) -> None:
    if not all(np.isfinite(array).all() for array in arrays):
        raise KQuantError(
            f"Layer {name!r} has NaN or infinite weights. Training has diverged: "
            "restore an earlier checkpoint, or lower the learning rate."
        )
