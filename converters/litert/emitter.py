"""Writes the integer graph as a .tflite file."""

from pathlib import Path

from kquant.converters.litert import grids, kernels
from kquant.converters.litert.elementwise import FIXED_OUTPUTS
from kquant.converters.litert.flatbuffer import Label, Value
from kquant.converters.litert.kernels import Codes
from kquant.converters.litert.lowering import Lowering
from kquant.converters.litert.splice import splice
from kquant.converters.litert.wishes import Wishes
from kquant.errors import KQuantError
from kquant.graph import Graph
from kquant.interface import Interface, Port

_BOUNDED = {**FIXED_OUTPUTS, "SOFTMAX": FIXED_OUTPUTS["LOGISTIC"]}
_WITHIN_INPUT = {"RESHAPE", "TRANSPOSE", "STRIDED_SLICE", "RESIZE_BILINEAR", "MEAN"}


def write(graph: Graph, interface: Interface, path: Path, integer_io: bool = False) -> None:
    """With `integer_io`, float inputs and outputs are int8, with one scale and zero point each."""
    lowering = Lowering(graph, Wishes(graph, integer_io))
    file = lowering.file
    inputs = {
        port.name: _input(lowering, tensor, port, integer_io)
        for tensor, port in zip(graph.inputs, interface.inputs, strict=True)
    }
    for node in graph.nodes:
        lowering.lower(node)
    results = [_result(lowering, tensor, integer_io) for tensor in graph.outputs]
    splice(file, lowering.pieces, results)
    outputs: dict[str, Value] = {}
    for tensor, port, y in zip(graph.outputs, interface.outputs, results, strict=True):
        if integer_io and y.dtype == "float32":
            label = _output_label(lowering, tensor, port, y)
            y = file.add("QUANTIZE", [y], Value(port.name, y.dims, "int8", label))
        if y in (*inputs.values(), *outputs.values()):  # A tensor has one name.
            y = kernels.copy(file, y, y.like(y.dims, port.name))
        outputs[port.name] = y
    path.write_bytes(file.pack(inputs, outputs, interface.to_json()))


def _input(lowering: Lowering, tensor: str, port: Port, integer_io: bool) -> Value:
    known = lowering.graph.tensors[tensor]
    if not (integer_io and known.dtype == "float32"):
        lowering.reals[tensor] = Value(port.name, known.shape, known.dtype)
        return lowering.reals[tensor]
    span = lowering.wishes.input_range(tensor)
    if span is None:
        raise _no_range("input", port)
    grid = grids.covering(span)
    x = Value(port.name, known.shape, "int8", grids.label_of(grid))
    lowering.codes[tensor] = Codes(x, grid)
    return x


def _result(lowering: Lowering, tensor: str, integer_io: bool) -> Value:
    codes = lowering.codes.get(tensor)
    if not (integer_io and codes):
        return lowering.real(tensor)
    grid = codes.grid if grids.is_flat(codes.grid) else grids.covering(grids.reach(codes.grid))
    return kernels.regrid(lowering.file, codes, grid, grids.label_of(grid)).value


def _output_label(lowering: Lowering, tensor: str, port: Port, y: Value) -> Label:
    if grid := lowering.wishes.grid(tensor):
        return grids.label_of(grids.covering(grids.reach(grid)))
    if label := _bounding_label(lowering, y):
        return label
    raise _no_range("output", port)


def _bounding_label(lowering: Lowering, y: Value) -> Label | None:
    """A float layer's result has a range if its op is bounded, or stays within codes it read."""
    producers = {tensor: op for op in lowering.file.operators for tensor in op.outputs}
    held = {lowering.reals.get(tensor): codes.grid for tensor, codes in lowering.codes.items()}
    while y not in held and y in producers and producers[y].name in _WITHIN_INPUT:
        y = producers[y].inputs[0]
    if y in held:
        return grids.label_of(grids.covering(grids.reach(held[y])))
    return _BOUNDED.get(producers[y].name) if y in producers else None


def _no_range(side: str, port: Port) -> KQuantError:
    return KQuantError(
        f"`integer_io` needs a range for {side} {port.name!r}, and there is none, because the "
        "layer beside it computes in float. Export without `integer_io`, or move that layer "
        "out of the model."
    )
