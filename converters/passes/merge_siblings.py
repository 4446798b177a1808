"""Dense layers that read the same codes and write floats become one matmul.

That is attention's query, key and value. It saves kernel launches, which only oneDNN feels.
"""

from collections import defaultdict
from dataclasses import replace
from functools import partial

import numpy as np
import tensorflow as tf

from kquant import ops
from kquant.converters.ir import is_int8_linear
from kquant.graph import Graph, Node, Tensor


def merge_siblings(graph: Graph) -> Graph:
    siblings: dict[str, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        on_codes = is_int8_linear(graph, node, "dense")
        if on_codes and not node.op.relu and graph.tensors[node.output].grid is None:
            siblings[node.input].append(node)
    replacements: dict[Node, list[Node]] = {}
    tensors = {}
    for first, *others in (group for group in siblings.values() if len(group) > 1):
        group, name = [first, *others], f"{first.output}_merged"
        weights, scale, bias = (
            np.concatenate([getattr(node.op, part) for node in group], -1)
            for part in ("weights", "scale", "bias")
        )
        tensors[name] = Tensor((*graph.tensors[first.output].shape[:-1], len(scale)))
        merged = replace(first.op.with_weights(weights), scale=scale, bias=bias)
        sizes = [len(node.op.scale) for node in group]
        split = partial(tf.split, num_or_size_splits=sizes, axis=-1)
        outputs = tuple(node.output for node in group)
        replacements |= {node: [] for node in others}
        replacements[first] = [
            Node(first.name, merged, first.inputs, (name,)),
            Node(first.name, ops.Opaque("splits a merged matmul", True, split), (name,), outputs),
        ]
    return graph.rewritten(replacements, tensors)
