"""The exported function: a compiled path, a path without XLA, and the choice between them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from kquant.backend.compiling import traced
from kquant.converters.ir import IntLinear, is_int8_linear
from kquant.converters.passes.limit_pairs import assert_exact, limit_pairs
from kquant.converters.passes.propagate_nan import propagate_nan
from kquant.converters.tensorflow import batches
from kquant.converters.tensorflow.lowering import lower
from kquant.converters.tensorflow.paths import Path, WeightsOf
from kquant.core import Graph, KQuantError, Node, ops
from kquant.runtime.session import has_onednn

Branch = Callable[[], list[tf.Tensor]]


class Serving:
    """Made eagerly. Called while a function is traced, it adds the model and gives its outputs."""

    def __init__(self, graph: Graph, engine: str | None = None) -> None:
        self._engine = engine = _checked_engine(engine)
        is_by_sample = batches.keeps_samples_apart(graph)
        self._may_halve = is_by_sample and any(is_int8_linear(graph, n) for n in graph.nodes)
        graph = propagate_nan(graph, is_by_sample or batches.has_fixed_rows(graph))
        graph = lower(limit_pairs(graph) if engine == "onednn" else graph)
        if engine == "onednn":
            assert_exact(graph)
        self._graph = graph = _with_shared_functions(graph)
        self._compiled, self._plain = (Path(graph, engine, compiles) for compiles in (True, False))

    def __call__(self, inputs: Sequence[tf.Tensor], compiles: Any = True) -> list[tf.Tensor]:
        """`compiles` may be a tensor, so that endpoints with and without XLA share the weights."""
        graph, weights_of = self._graph, _weight_constants(self._graph)
        types = [graph.tensors[tensor] for tensor in graph.inputs]
        inputs = [tf.ensure_shape(x, known.shape) for x, known in zip(inputs, types, strict=True)]
        # XLA compiles anew for each size. Where oneDNN can run the others, only one is compiled.
        shapes = [(self._engine == "onednn" and x.usual_shape) or x.shape for x in types]
        is_known = self._engine == "xla" or all(None not in shape[1:] for shape in shapes)
        checks = [tf.size(x) > 0 for x in inputs]  # The kernels mislabel an empty batch's result.
        checks += [
            tf.reduce_all(tf.shape(x)[1:] == shape[1:])
            for x, shape, known in zip(inputs, shapes, types, strict=True)
            if shape != known.shape
        ]

        def traced_path(path: Path, shapes: Sequence[Any]) -> Any:
            specs = [tf.TensorSpec(shape, x.dtype) for shape, x in zip(shapes, types, strict=True)]
            return _never_inlined(lambda x: path(x, weights_of)).get_concrete_function(specs)

        plain = traced_path(self._plain, [x.shape for x in types])
        otherwise = partial(batches.never_empty, partial(self._whole_or_halved, plain), inputs)
        if not is_known:
            return otherwise()
        compiled, usable = traced_path(self._compiled, shapes), tf.reduce_all([compiles, *checks])
        whole = partial(compiled, inputs)
        if not self._may_halve:
            return _choose(usable, whole, otherwise)
        # A small batch feels each choice, so it meets only one.
        return _choose(
            usable & ~batches.is_worth_halving(graph, inputs),
            whole,
            partial(_choose, usable, partial(batches.in_halves, compiled, inputs), otherwise),
        )

    def _whole_or_halved(self, function: Any, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        if not self._may_halve:
            return function(inputs)
        is_small = ~batches.is_worth_halving(self._graph, inputs)
        return _choose(
            is_small, partial(function, inputs), partial(batches.in_halves, function, inputs)
        )


def _checked_engine(engine: str | None) -> str:
    if engine not in (None, "onednn", "xla"):
        raise KQuantError(f"`engine` must be 'onednn' or 'xla'; received {engine!r}.")
    if engine == "onednn" and not has_onednn():
        raise KQuantError(
            "This build of TensorFlow has no fast oneDNN int8 kernels; x86-64 builds do. "
            "Leave out `engine`, or pass `engine='xla'`, which runs on every CPU."
        )
    return engine or ("onednn" if has_onednn() else "xla")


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
        id(node.op.weights): tf.constant(_stored_weights(node), tf.int8, name="weights")
        for node in graph.nodes
        if isinstance(node.op, IntLinear)
    }
    return lambda node: constants[id(node.op.weights)] if isinstance(node.op, IntLinear) else None


def _stored_weights(node: Node) -> np.ndarray:
    """The weights in oneDNN's layout. Other kernels reshape the same constant."""
    linear, weights = node.op.linear, node.op.weights
    if linear.kind == "embedding":
        return weights.T
    if linear.kind == "depthwise":
        return weights.reshape(*weights.shape[:-2], linear.groups, -1)
    return weights[None, None] if linear.kind == "dense" else weights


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
