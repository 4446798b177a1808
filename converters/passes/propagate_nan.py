"""Quantizing a NaN gives an ordinary number, so a sample that holds one is marked at the end."""

from dataclasses import replace

from kquant.converters.ir import IntLinear, MarkNan, Quantize
from kquant.core import Graph, Node, ops

_PASSES_NAN = (ops.Affine, ops.Pad, ops.Activation)


def propagate_nan(graph: Graph, by_sample: bool) -> Graph:
    """Each float output gets a `MarkNan`, if float inputs lead to it through int8 layers."""
    entries, _ = _flow(graph)
    nodes, tensors, outputs = list(graph.nodes), dict(graph.tensors), []
    for y in graph.outputs:
        if entries.get(y) and tensors[y].dtype == "float32" and f"{y}_marked" not in tensors:
            tensors[f"{y}_marked"] = tensors[y]
            nodes.append(Node("mark_nan", MarkNan(by_sample), (y, *entries[y]), (f"{y}_marked",)))
        outputs.append(f"{y}_marked" if f"{y}_marked" in tensors else y)
    return replace(graph, nodes=tuple(nodes), tensors=tensors, outputs=tuple(outputs))


def nan_inputs(graph: Graph) -> tuple[int, ...]:
    """The places of the float inputs in which the model replaces no NaN before it quantizes."""
    _, origins = _flow(graph)
    replacing = (
        n
        for n in graph.nodes
        if isinstance(n.op, ops.FloatFallback) and (n.op.kind == "select" or not n.op.is_plain)
    )
    cleaned = {x for node in replacing for tensor in node.inputs for x in origins.get(tensor, ())}
    return tuple(place for place, x in enumerate(graph.inputs) if x in origins and x not in cleaned)


def _flow(graph: Graph) -> tuple[dict[str, dict[str, None]], dict[str, set[str]]]:
    """For a tensor after int8 layers, the float tensors that entered those; and for a tensor
    before any, the float inputs that it comes from."""
    origins = {x: {x} for x in graph.inputs if "float" in graph.tensors[x].dtype}
    entries: dict[str, dict[str, None]] = {}
    for node in graph.nodes:
        entered = {entry: None for x in node.inputs for entry in entries.get(x, ())}
        fresh = [x for x in node.inputs if x in origins and graph.tensors[x].dtype == "float32"]
        if isinstance(node.op, Quantize | IntLinear | ops.DynamicScale | ops.Divide):
            entered |= dict.fromkeys(_earliest(graph, x) for x in fresh)
        elif sources := {origin for x in node.inputs for origin in origins.get(x, ())}:
            origins |= dict.fromkeys(() if entered else node.outputs, sources)
        entries |= dict.fromkeys(node.outputs, entered)
    return entries, origins


def _earliest(graph: Graph, tensor: str) -> str:
    """Looking at the input itself lets the ops behind it stay fused."""
    while (node := graph.producer(tensor, _PASSES_NAN)) and graph.tensors[
        node.input
    ].dtype == "float32":
        tensor = node.input
    return tensor
