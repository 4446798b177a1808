"""The exported function: the fast path and the portable path, and the choice between them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from kquant import ops
from kquant.compiling import traced
from kquant.converters.ir import IntLinear, is_int8_linear
from kquant.converters.onednn import kernels, portable
from kquant.converters.onednn.fused import FusedPath, plain
from kquant.converters.onednn.lowering import is_matmul, lower, widen_groups
from kquant.converters.onednn.names import op_name
from kquant.converters.passes.merge_siblings import merge_siblings
from kquant.converters.passes.widen_stems import widen_stems
from kquant.graph import Graph, Node

Emit = Callable[[Node, Sequence[tf.Tensor]], list[tf.Tensor]]
Path = Callable[[], list[tf.Tensor]]

_NARROW_WEIGHT = 64
"""With weights no larger, and uint8 inputs, sums are exact without VNNI too."""

_CALLS = {"PartitionedCall", "StatefulPartitionedCall"}


def emit_model(graph: Graph, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Add the model to the `tf.function` that is being traced, and return its outputs."""
    inputs = [
        tf.ensure_shape(x, graph.tensors[tensor].shape)
        for x, tensor in zip(inputs, graph.inputs, strict=True)
    ]
    kernel_nodes = [node for node in graph.nodes if is_int8_linear(graph, node)]
    is_narrow = all(np.abs(node.op.weights).max() <= _NARROW_WEIGHT for node in kernel_nodes)
    graph = widen_groups(widen_stems(merge_siblings(graph)))
    graph = _with_shared_functions(graph) if kernel_nodes else graph
    constants = {
        id(node.op.weights): tf.constant(_stored_weights(graph, node), tf.qint8, name="weights")
        for node in graph.nodes
        if isinstance(node.op, IntLinear)
    }

    def weights_of(node: Node) -> tf.Tensor | None:
        if not isinstance(node.op, IntLinear):
            return None
        if id(node.op.weights) in constants:
            return constants[id(node.op.weights)]
        # Lowering adds only kernels of ones, which need no storing.
        return tf.bitcast(tf.ones(_stored_weights(graph, node).shape, tf.int8), tf.qint8)

    lowered = lower(graph, allow_signed=not is_narrow)

    def fused_path(inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        def run() -> list[tf.Tensor]:
            has_fixed_size = all(None not in x.shape[1:] for x in inputs)
            return _run(lowered, inputs, FusedPath(lowered, weights_of, has_fixed_size).emit)

        return _on_one_thread(run) if kernel_nodes else run()

    def fast_path(inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """XLA compiles anew for each size, so of unknown sizes only the usual one is compiled."""
        usual = [
            (x, graph.tensors[t].usual_shape) for x, t in zip(inputs, graph.inputs, strict=True)
        ]
        matches = [tf.reduce_all(tf.shape(x)[1:] == shape[1:]) for x, shape in usual if shape]
        if not matches:
            return fused_path(inputs)
        return _choose(
            matches,
            lambda: fused_path([tf.ensure_shape(x, shape or x.shape) for x, shape in usual]),
            lambda: fused_path(inputs),
        )

    def portable_path(inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return _run(graph, inputs, lambda node, x: portable.emit(graph, node, x, weights_of(node)))

    if not kernel_nodes:
        return _never_empty(fast_path, inputs)
    # The kernels also mislabel the result of an empty batch.
    usable = [tf.size(x) > 0 for x in inputs] + ([] if is_narrow else [kernels.sums_are_exact()])
    return _choose(usable, lambda: fast_path(inputs), lambda: _never_empty(portable_path, inputs))


def _never_empty(
    path: Callable[[Sequence[tf.Tensor]], list[tf.Tensor]], inputs: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """Run an empty batch as one blank sample: TensorFlow's float convs mislabel it too."""
    if any(x.shape[:1].as_list() != [None] for x in inputs):
        return path(inputs)
    is_empty = tf.reduce_all([tf.equal(tf.shape(x)[0], 0) for x in inputs])
    extra, filled = tf.cast(is_empty, tf.int32), []
    for x in inputs:
        blank = tf.zeros((), x.dtype)
        filled.append(
            tf.pad(x, [(0, extra)] + [(0, 0)] * (x.shape.rank - 1), constant_values=blank)
        )
        filled[-1].set_shape(x.shape)
    end = tf.where(is_empty, 0, tf.int32.max)
    return [y[:end] if y.shape[:1].as_list() == [None] else y for y in path(filled)]


def _choose(conditions: list[tf.Tensor], if_all: Path, otherwise: Path) -> list[tf.Tensor]:
    return tf.nest.flatten(tf.cond(tf.reduce_all(conditions), if_all, otherwise))


def _stored_weights(graph: Graph, node: Node) -> np.ndarray:
    """The weights in their kernel's layout. The portable path reshapes the same constant."""
    linear, weights = node.op.linear, node.op.weights
    if linear.kind == "embedding":
        return weights.T
    if linear.kind == "depthwise":
        return weights.reshape(*weights.shape[:-2], linear.groups, -1)
    return weights.reshape(weights.shape[-2:]) if is_matmul(graph, node) else weights


def _with_shared_functions(graph: Graph) -> Graph:
    """Make each heavy opaque node a function, so that both paths share its float weights."""
    shared = {
        node: [replace(node, op=replace(node.op, function=traced(node.op.function)))]
        for node in graph.nodes
        if isinstance(node.op, ops.Opaque)
        and node.op.function
        and node.op.has_weights
        and not node.op.is_light
    }
    return graph.rewritten(shared)


def _run(graph: Graph, inputs: Sequence[tf.Tensor], emit: Emit) -> list[tf.Tensor]:
    values = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        with tf.name_scope(op_name(node.name)):
            results = emit(node, [values[tensor] for tensor in node.inputs])
        for tensor, value in zip(node.outputs, results, strict=True):
            shape = tf.TensorShape(graph.tensors[tensor].shape)
            if isinstance(node.op, ops.Opaque) and not value.shape.is_subtype_of(shape):
                value = tf.ensure_shape(value, shape)  # The kernels trust what a layer declares.
            value.set_shape(shape)
            values[tensor] = value
    return [plain(values[tensor]) for tensor in graph.outputs]


def _on_one_thread(path: Path) -> list[tf.Tensor]:
    """Run the ops in order on the calling thread; each kernel still uses every core.

    That saves a hand-over between threads for each op, and keeps the kernels' caches warm.
    """
    attributes = {"_noinline": True}
    polymorphic = tf.function(path, autograph=False, experimental_attributes=attributes)
    function = polymorphic.get_concrete_function()
    if _has_control_flow(function):  # It would wait for a second thread, and may never get one.
        return function()
    function.add_to_graph()
    outputs = tf.raw_ops.StatefulPartitionedCall(
        args=function.captured_inputs,
        Tout=[value.dtype for value in function.outputs],
        f=function,
        executor_type="SINGLE_THREADED_EXECUTOR",
    )
    for value, inner in zip(outputs, function.outputs, strict=True):
        value.set_shape(inner.shape)
    return list(outputs)


def _has_control_flow(function: Any) -> bool:
    definition = function.graph.as_graph_def()
    inner = (node for body in definition.library.function for node in body.node_def)
    return any(
        node.op not in _CALLS and any(value.HasField("func") for value in node.attr.values())
        for node in (*definition.node, *inner)
    )
