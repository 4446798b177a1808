"""Dense layers that read the same quantized tensor and write floats become one matmul.

That is attention's query, key and value. It saves kernel launches, which only oneDNN feels.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from kquant.converters.ir import is_int8_linear
from kquant.core import Edit, Graph, Node, Tensor, ops


def merge_siblings(graph: Graph) -> Graph:
    siblings: dict[str, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        in_int8 = is_int8_linear(graph, node, "dense")
        if in_int8 and not node.op.relu and graph.tensors[node.output].qparams is None:
            siblings[node.input].append(node)
    edit = Edit(graph)
    for group in (group for group in siblings.values() if len(group) > 1):
        weights, scale, bias = (
            np.concatenate([getattr(node.op, part) for node in group], -1)
            for part in ("weights", "scale", "bias")
        )
        first, leading, end = group[0], graph.tensors[group[0].output].shape[:-1], 0
        op = replace(first.op.with_weights(weights), scale=scale, bias=bias)
        merged = edit.add(first, op, first.inputs, Tensor((*leading, len(scale))))
        for node in group:
            own = slice(end, end := end + len(node.op.scale))
            edit.add(node, ops.Slice((*[slice(None)] * len(leading), own)), [merged])
    return edit.result()
