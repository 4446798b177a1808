"""The exported function: the fast path and the portable path, and the choice between them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from kquant.backend.compiling import traced
from kquant.converters.ir import IntLinear, is_int8_linear
from kquant.converters.passes.merge_siblings import merge_siblings
from kquant.converters.passes.merge_stem_pixels import merge_stem_pixels
from kquant.converters.passes.propagate_nan import propagate_nan
from kquant.converters.tensorflow import batches, portable
from kquant.converters.tensorflow.onednn import kernels
from kquant.converters.tensorflow.onednn.emitter import FusedPath, plain
from kquant.converters.tensorflow.onednn.lowering import is_matmul, lower, widen_groups
from kquant.core import Graph, Node, ops
from kquant.runtime.tensorflow_names import op_name

Emit = Callable[[Node, Sequence[tf.Tensor]], list[tf.Tensor]]
WeightsOf = Callable[[Node], tf.Tensor | None]
Branch = Callable[[], list[tf.Tensor]]

_NARROW_WEIGHT = 64
"""With weights no larger, and uint8 inputs, sums are exact without VNNI too."""


class Serving:
    """Made eagerly. Called while a function is traced, it adds the model and gives its outputs."""

    def __init__(self, graph: Graph) -> None:
        kernel_weights = [node.op.weights for node in graph.nodes if is_int8_linear(graph, node)]
        self.has_kernels = bool(kernel_weights)
        self.is_narrow = all(np.abs(weights).max() <= _NARROW_WEIGHT for weights in kernel_weights)
        is_by_sample = batches.keeps_samples_apart(graph)
        self.may_halve = self.has_kernels and is_by_sample
        graph = propagate_nan(graph, is_by_sample or batches.has_fixed_rows(graph))
        graph = widen_groups(merge_stem_pixels(merge_siblings(graph)))
        self.graph = _with_shared_functions(graph) if self.has_kernels else graph
        self.lowered = lower(self.graph, allow_signed=not self.is_narrow)

    def __call__(self, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        graph, weights_of = self.graph, _weight_constants(self.graph)
        specs = [
            tf.TensorSpec(graph.tensors[t].shape, graph.tensors[t].dtype) for t in graph.inputs
        ]
        inputs = [tf.ensure_shape(x, spec.shape) for x, spec in zip(inputs, specs, strict=True)]

        def fast_path(inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
            return _fast_path(self.lowered, weights_of, inputs)

        if not self.has_kernels:
            return batches.never_empty(fast_path, inputs)
        fast = _never_inlined(fast_path).get_concrete_function(specs)
        whole = partial(fast, inputs)
        slow = partial(batches.never_empty, partial(_portable_path, graph, weights_of), inputs)
        checks = [tf.size(x) > 0 for x in inputs]  # The kernels mislabel an empty batch's result.
        usable = tf.reduce_all(checks if self.is_narrow else [*checks, kernels.sums_are_exact()])
        if not self.may_halve:
            return _choose(usable, whole, slow)
        return _choose(
            usable & ~batches.is_worth_halving(graph, inputs),
            whole,
            lambda: _choose(usable, partial(batches.in_halves, fast, inputs), slow),
        )


def _fast_path(graph: Graph, weights_of: WeightsOf, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """XLA compiles anew for each size, so of unknown sizes only the usual one is compiled."""

    def run(inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        has_fixed_size = all(None not in x.shape[1:] for x in inputs)
        return _run(graph, inputs, FusedPath(graph, weights_of, has_fixed_size).emit)

    usual = [(x, graph.tensors[t].usual_shape) for x, t in zip(inputs, graph.inputs, strict=True)]
    matches = [tf.reduce_all(tf.shape(x)[1:] == shape[1:]) for x, shape in usual if shape]
    if not matches:
        return run(inputs)
    return _choose(
        tf.reduce_all(matches),
        lambda: run([tf.ensure_shape(x, shape or x.shape) for x, shape in usual]),
        lambda: run(inputs),
    )


def _portable_path(
    graph: Graph, weights_of: WeightsOf, inputs: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    return _run(graph, inputs, lambda node, x: portable.emit(graph, node, x, weights_of(node)))


def _choose(condition: tf.Tensor, usually: Branch, otherwise: Branch) -> list[tf.Tensor]:
    # The executor visits each op of an inlined branch, even of the one that is not taken.
    return tf.nest.flatten(tf.cond(condition, usually, _never_inlined(otherwise)))


def _never_inlined(function: Callable[..., list[tf.Tensor]]) -> Any:
    return tf.function(function, autograph=False, experimental_attributes={"_noinline": True})


def _weight_constants(graph: Graph) -> WeightsOf:
    """Adds each kernel once, outside the paths, so that they share it.

    They are int8, since Grappler turns a qint8 constant into text and back, which takes seconds.
    """
    constants = {
        id(node.op.weights): tf.constant(_stored_weights(graph, node), tf.int8, name="weights")
        for node in graph.nodes
        if isinstance(node.op, IntLinear)
    }
    return lambda node: constants[id(node.op.weights)] if isinstance(node.op, IntLinear) else None


def _stored_weights(graph: Graph, node: Node) -> np.ndarray:
    """The weights in their kernel's layout. The portable path reshapes the same constant."""
    linear, weights = node.op.linear, node.op.weights
    if linear.kind == "embedding":
        return weights.T
    if linear.kind == "depthwise":
        return weights.reshape(*weights.shape[:-2], linear.groups, -1)
    return weights.reshape(weights.shape[-2:]) if is_matmul(graph, node) else weights


def _with_shared_functions(graph: Graph) -> Graph:
    """Make each heavy fallback node a function, so that both paths share its float weights."""
    shared = {
        node: [replace(node, op=replace(node.op, function=traced(node.op.function)))]
        for node in graph.nodes
        if isinstance(node.op, ops.FloatFallback)
        and node.op.function
        and node.op.has_weights
        and not node.op.is_light
    }
    return graph.rewritten(shared)


def _run(graph: Graph, inputs: Sequence[tf.Tensor], emit: Emit) -> list[tf.Tensor]:
    def run_node(node: Node, operands: list[tf.Tensor]) -> Iterator[tf.Tensor]:
        with tf.name_scope(op_name(node.name)):
            results = emit(node, operands)
        for tensor, value in zip(node.outputs, results, strict=True):
            shape = tf.TensorShape(graph.tensors[tensor].shape)
            if isinstance(node.op, ops.FloatFallback) and not value.shape.is_subtype_of(shape):
                value = tf.ensure_shape(value, shape)  # The kernels trust what a layer declares.
            value.set_shape(shape)
            yield value

    return list(map(plain, graph.run(inputs, run_node)))
