"""Ways to run a batch other than as it came: in two halves, or filled if it is empty."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kquant.backend import float_ops
from kquant.converters.ir import IntLinear
from kquant.core import Graph, Node, Tensor, ops
from kquant.core.cost import multiply_accumulates
from kquant.core.synthetic import made_up

Path = Callable[[Sequence[tf.Tensor]], list[tf.Tensor]]

_LEAST_WORK = 1 << 28
"""Multiply-accumulates in a batch, below which halving it gains nothing."""

_TRIAL_LENGTH = 8
"""Stands in for an unknown height, width or length."""


def never_empty(path: Path, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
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


def in_halves(function: Any, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """The halves run side by side, so each uses the cores while the other is between kernels."""
    function.add_to_graph()
    types, middle = [y.dtype for y in function.outputs], tf.shape(inputs[0])[0] // 2
    # Ordinary calls would be put in sequence if the function holds a DeepCopy or an Assert.
    first, second = (
        tf.raw_ops.PartitionedCall(
            args=[*(x[half] for x in inputs), *function.captured_inputs], Tout=types, f=function
        )
        for half in (slice(middle), slice(middle, None))
    )
    results = zip(first, second, function.outputs, strict=True)
    return [tf.ensure_shape(tf.concat(halves, 0), declared.shape) for *halves, declared in results]


def is_worth_halving(graph: Graph, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
    work = sum(multiply_accumulates(graph, node) for node in graph.nodes)
    size, *others = (tf.shape(x)[0] for x in inputs)
    is_large = size >= max(2, _LEAST_WORK // work)
    return tf.reduce_all([is_large, *(tf.equal(size, other) for other in others)])


def keeps_samples_apart(graph: Graph) -> bool:
    """Whether every sample's result is the same in any batch."""
    used = {*graph.inputs, *(tensor for node in graph.nodes for tensor in node.outputs)}
    if any(graph.tensors[tensor].shape[:1] != (None,) for tensor in used):
        return False
    return all(_is_by_sample(graph, node) or _seems_by_sample(graph, node) for node in graph.nodes)


def has_fixed_rows(graph: Graph) -> bool:
    """Whether the model fixes its batch size, and every tensor has a row for each sample."""
    used = {*graph.inputs, *(tensor for node in graph.nodes for tensor in node.outputs)}
    sizes = {graph.tensors[tensor].shape[:1] for tensor in used}
    return len(sizes) == 1 and sizes.isdisjoint({(), (None,)})


def _is_by_sample(graph: Graph, node: Node) -> bool:
    ranks = {len(graph.tensors[tensor].shape) for tensor in node.inputs}
    is_known = not isinstance(node.op, ops.FloatFallback | ops.Move)
    return isinstance(node.op, IntLinear) or (is_known and len(ranks) == 1 and ranks != {1})


def _seems_by_sample(graph: Graph, node: Node) -> bool:
    """The user's own code has to be tried: on a faint batch and a loud one, apart and joined."""
    inputs, outputs = ([graph.tensors[t] for t in side] for side in (node.inputs, node.outputs))
    if all(x.is_static for x in inputs) and not all(y.is_static for y in outputs):
        return False  # A length depends on the values, as when text is padded to the longest.
    if any(isinstance(x, tf.Variable) for x in getattr(node.op, "resources", ())):
        return False  # Each row of a batch has a state of its own.
    generator = np.random.default_rng(0)
    parts = [
        [
            made_up(x.shape, x.dtype, size, _TRIAL_LENGTH, _span(x, loudness), generator)
            for x in inputs
        ]
        for size, loudness in ((1, 1e-2), (2, 1e3))
    ]

    def run(values: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [y.numpy() for y in float_ops.evaluate(node.op, list(map(tf.constant, values)))]

    try:
        return all(map(_agree, _joined(list(map(run, parts))), run(_joined(parts))))
    except Exception:  # It is particular about its inputs.
        return False


def _span(tensor: Tensor, loudness: float) -> tuple[float, float]:
    if tensor.dtype in ("float32", "string"):
        return 0, loudness
    return 0, 100 if tensor.dtype != "bool" and loudness > 1 else 1


def _joined(parts: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
    return [np.concatenate(values) for values in zip(*parts, strict=True)]


def _agree(apart: np.ndarray, together: np.ndarray) -> bool:
    if apart.shape != together.shape or apart.dtype.kind != "f":
        return np.array_equal(apart, together)
    apart, together = (x.reshape(3, -1) for x in (apart, together))
    slack = 1e-4 * np.abs(apart).max(1, keepdims=True)  # A NaN fails, since it proves nothing.
    return bool(np.all(np.abs(apart - together) <= slack))
