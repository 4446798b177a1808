"""Walks a model's calls, opening every block that can be opened."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras
import tensorflow as tf

from kquant import ops
from kquant.config import Origin
from kquant.errors import KQuantError, first_line
from kquant.graph import Graph, Node, Tensor
from kquant.keras_internals import RecordedCall, mask_of, recorded_calls
from kquant.layers.annotate import Annotate
from kquant.layers.calls import Call, KerasCall, with_mask
from kquant.tracing import recognize
from kquant.tracing.activations import is_probed, name_activations
from kquant.tracing.masks import masks_leaving_blocks
from kquant.tracing.unroll import Unrolled, UnrollError, is_block, unroll
from kquant.tracing.weightless import stock_name


@dataclass(frozen=True, eq=False)
class Trace:
    """A model as a flat graph.

    Attributes:
        calls: How each node runs in float.
        origins: For each node in turn, the layers that it came from.
        output_nest: The model's nest of outputs, holding their positions in the graph's.
        results: For each layer, by `id`, the tensors of its first call.
        whole_blocks: Why each block that stayed whole did, by its place in the walk.
    """

    graph: Graph
    calls: dict[Node, Call]
    origins: list[Origin]
    output_nest: Any
    results: dict[int, tuple[str, ...]]
    whole_blocks: dict[int, str]


def trace(model: keras.Model, inputs: Any, whole_blocks: dict[int, str] | None = None) -> Trace:
    """Trace `model` on a nest of `keras.Input`s.

    Given the `whole_blocks` of an earlier trace, this repeats it and skips the checks.
    """
    with masks_leaving_blocks(model):
        return _trace(_Tracer(model, whole_blocks), inputs)


def _trace(tracer: "_Tracer", inputs: Any) -> Trace:
    flat_inputs = keras.tree.flatten(inputs)
    for tensor in flat_inputs:
        tracer.ids[id(tensor)] = tracer.new_tensor(recognize.tensor_type(tensor))
    try:
        result = tracer.model(inputs, training=True)
    except Exception as error:
        raise KQuantError(
            f"The model cannot be called on inputs {inputs}: {first_line(error)}. "
            "Check that it runs in float, on data shaped like the calibration data."
        ) from error
    outputs = [tensor for tensor in keras.tree.flatten(result) if tensor is not None]
    tracer.walk(outputs, Origin(), "")
    graph_outputs = tuple(tracer.masked_output(tensor) for tensor in outputs)
    graph_inputs = tuple(tracer.ids[id(tensor)] for tensor in flat_inputs)
    graph = Graph(tuple(tracer.calls), tracer.tensors, graph_inputs, graph_outputs)

    named = name_activations(graph, tracer.calls, tracer.probed)
    tracer.origins.update({new: tracer.origins[old] for old, new in named.items()})
    graph = graph.rewritten({old: [new] for old, new in named.items()})
    return Trace(
        graph,
        {node: tracer.calls[node] for node in graph.nodes},
        [tracer.origins[node] for node in graph.nodes],
        _positions(result),
        tracer.results,
        tracer.whole_blocks,
    )


class _Tracer:
    def __init__(self, model: keras.Model, whole_blocks: dict[int, str] | None) -> None:
        self.model = model
        self.checks = whole_blocks is None
        self.whole_blocks = dict(whole_blocks or {})
        self.blocks_seen = 0
        self.ids: dict[int, str] = {}
        self.tensors: dict[str, Tensor] = {}
        self.calls: dict[Node, Call] = {}
        self.origins: dict[Node, Origin] = {}
        self.results: dict[int, tuple[str, ...]] = {}
        self.probed: set[Node] = set()

    def new_tensor(self, tensor: Tensor) -> str:
        name = f"t{len(self.tensors)}"
        self.tensors[name] = tensor
        return name

    def add(
        self, name: str, origin: Origin, call: Call, inputs: Sequence[str], types: Sequence[Tensor]
    ) -> Node:
        node = Node(name, call.op, tuple(inputs), tuple(map(self.new_tensor, types)))
        self.calls[node], self.origins[node] = call, origin
        return node

    def ids_of(self, tensors: Sequence[keras.KerasTensor | None]) -> list[str]:
        return [self.ids[id(tensor)] for tensor in tensors if tensor is not None]

    def walk(self, outputs: list[keras.KerasTensor], origin: Origin, scope: str) -> None:
        for call in recorded_calls(outputs, self.ids):
            if id(call.outputs[0]) not in self.ids:  # A block may have needed it as a mask.
                is_model = call.operation is self.model  # No rule means the whole model.
                within = origin if is_model else _within(origin, call.operation, scope)
                results = self._visit(call, within, scope)
                self.ids.update(zip(map(id, call.outputs), results, strict=True))
                self.results.setdefault(id(call.operation), tuple(results))

    def _visit(self, call: RecordedCall, origin: Origin, scope: str) -> Sequence[str]:
        operation = call.operation
        name = scope + operation.name
        if recognize.is_no_op(call):
            return self.ids_of(call.tensors)
        if stages := recognize.known_stages(call):
            inputs: Sequence[str] = self.ids_of(recognize.data_inputs(call))
            for stage, output in stages:
                inputs = self.add(name, origin, stage, inputs, [output]).outputs
            return inputs
        reason = None
        if is_block(operation) and not recognize.obstacle(call):
            place, self.blocks_seen = self.blocks_seen, self.blocks_seen + 1
            try:
                if place not in self.whole_blocks:
                    return self._enter(operation, unroll(call, self.checks), origin, scope)
            except UnrollError as error:
                self.whole_blocks[place] = f"kept whole, because {error}"
            reason = self.whole_blocks[place]
        types = [recognize.tensor_type(tensor) for tensor in call.outputs]
        opaque = recognize.opaque_call(call, reason)
        node = self.add(name, origin, opaque, self.ids_of(call.tensors + call.masks), types)
        if is_probed(operation, stock_name(operation)):
            self.probed.add(node)
        return node.outputs

    def _enter(self, block: Any, unrolled: Unrolled, origin: Origin, scope: str) -> list[str]:
        is_unnamed = block is self.model or isinstance(block, Annotate)
        inner_scope = scope if is_unnamed else f"{scope}{block.name}/"
        self.walk(unrolled.outputs + unrolled.losses, origin, inner_scope)
        results = self.ids_of(unrolled.outputs)
        name = scope + block.name
        if unrolled.losses:
            inputs = [results[0], *self.ids_of(unrolled.losses)]
            types = [self.tensors[results[0]]]
            results[0] = self.add(name, origin, _added_losses(block), inputs, types).output
        if block.activity_regularizer:
            loss = recognize.activity_loss(block)
            results = [self.add(name, origin, loss, [y], [self.tensors[y]]).output for y in results]
        return results

    def masked_output(self, tensor: keras.KerasTensor) -> str:
        """A model's output keeps its mask, which weights the loss."""
        output, mask = self.ids[id(tensor)], mask_of(tensor)
        if mask is None:
            return output
        self.walk([mask], Origin(), "")
        op = ops.Opaque("attaches the mask for the loss")
        call = KerasCall(op, None, lambda inputs, _: with_mask(*inputs))
        inputs = [output, self.ids[id(mask)]]
        return self.add("output_mask", Origin(), call, inputs, [self.tensors[output]]).output


def _positions(result: Any) -> Any:
    count = itertools.count()
    flat = [None if y is None else next(count) for y in keras.tree.flatten(result)]
    return keras.tree.pack_sequence_as(result, flat)


def _within(outer: Origin, operation: Any, scope: str) -> Origin:
    inner = Origin(
        (*outer.names, operation.name, scope + operation.name),
        outer.classes | {kind.__name__ for kind in type(operation).__mro__},
        outer.annotation,
    )
    return replace(inner, annotation=operation.rule) if isinstance(operation, Annotate) else inner


def _added_losses(block: keras.Layer) -> KerasCall:
    def run(inputs: Sequence[tf.Tensor], training: Any) -> tf.Tensor:
        block.add_loss(list(inputs[1:]))
        return inputs[0]

    return KerasCall(ops.Opaque("adds a loss in training"), None, run)
