"""Writes the integer graph as an ONNX model."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from kquant.converters.ir import IntLinear
from kquant.converters.onnx import linear, weightless
from kquant.converters.onnx.builder import IR_VERSION, OPSET
from kquant.converters.onnx.foreign import Foreign
from kquant.converters.onnx.runtime import INTERFACE_KEY
from kquant.converters.onnx.values import Real, Writer
from kquant.converters.passes.widen_stems import widen_stems
from kquant.graph import Graph
from kquant.interface import Interface, Port


def write(graph: Graph, interface: Interface, path: Path) -> None:
    graph, names = widen_stems(graph), _port_names(interface)
    inputs, outputs = names[: len(graph.inputs)], names[len(graph.inputs) :]
    out, prefix = Writer(reserved=names), "float:"
    while any(name.startswith(prefix) for name in (*names, *(node.name for node in graph.nodes))):
        prefix += ":"
    foreign = Foreign(out, graph, prefix)
    values: dict[str, Any] = {
        tensor: Real(name, len(graph.tensors[tensor].shape))
        for tensor, name in zip(graph.inputs, inputs, strict=True)
    }
    for node in graph.nodes:
        out.layer = node.name
        if node in foreign.nodes:
            foreign.connect(node, values)
        else:
            emit = linear.emit if isinstance(node.op, IntLinear) else weightless.emit
            values[node.output] = emit(out, graph, node, [values[t] for t in node.inputs])
    for tensor, name in zip(graph.outputs, outputs, strict=True):
        out.alias(out.settled(out.laid_out(values[tensor], False)), name)
    model = helper.make_model(
        out.graph(
            list(map(_value_info, inputs, interface.inputs)),
            list(map(_value_info, outputs, interface.outputs)),
        ),
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET), *foreign.opsets],
        producer_name="kquant",
    )
    helper.set_model_props(model, {INTERFACE_KEY: interface.to_json()})
    onnx.save(model, path, format="protobuf")


def _port_names(interface: Interface) -> list[str]:
    """Distinct names for the inputs, then the outputs."""
    names: list[str] = []
    for port in (*interface.inputs, *interface.outputs):
        name = port.name
        while not name or name in names:
            name += "_"
        names.append(name)
    return names


def _value_info(name: str, port: Port) -> onnx.ValueInfoProto:
    dtype = np.dtype(object if port.dtype == "string" else port.dtype)
    # Runtimes take unknown lengths of one name to be equal, so each has its own.
    shape = [f"{name}_{axis}" if n is None else n for axis, n in enumerate(port.shape)]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)
