"""Turns each node of the integer graph into LiteRT operators, in int8 wherever ranges allow."""

from dataclasses import replace
from functools import partial

import numpy as np

from kquant import float_ops, ops
from kquant.converters.ir import Dequantize, IntLinear, Quantize
from kquant.converters.litert import elementwise, grids, kernels, means
from kquant.converters.litert.flatbuffer import File, Label, Value
from kquant.converters.litert.float_linear import float_linear
from kquant.converters.litert.kernels import Codes
from kquant.converters.litert.moves import does_nothing, known_move
from kquant.converters.litert.splice import Piece
from kquant.converters.litert.stem import merge_pixels
from kquant.converters.litert.wishes import ELEMENTWISE, Wishes
from kquant.graph import Graph, Node
from kquant.numerics import MIDDLE_CODE, Grid

_COARSEST_PRODUCT = 1.4
"""In planned steps, as the root mean square over the channels."""


class Lowering:
    """`reals` and `codes` map a tensor of the graph to its forms in the file.

    A float tensor may be held as codes, and codes may be held on a grid other than the graph's.
    A reader converts what it cannot use, and conversions that nothing reads are dropped.

    Attributes:
        pieces: What is left for TensorFlow's converter.
    """

    def __init__(self, graph: Graph, wishes: Wishes) -> None:
        self.graph, self.wishes, self.file = graph, wishes, File()
        self.reals: dict[str, Value] = {}
        self.codes: dict[str, Codes] = {}
        self.pieces: list[Piece] = []

    def real(self, tensor: str) -> Value:
        if tensor not in self.reals:
            self.reals[tensor] = kernels.dequantize(self.file, self.codes[tensor])
        return self.reals[tensor]

    def _exact(self, tensor: str, label: Label | None = None) -> Codes:
        """The codes on the graph's own grid."""
        return kernels.regrid(self.file, self.codes[tensor], self.graph.grid(tensor), label)

    def lower(self, node: Node) -> None:
        has_codes = any(tensor in self.codes for tensor in node.inputs)
        if isinstance(node.op, Quantize):
            result = self._quantize(node)
        elif isinstance(node.op, Dequantize) or (has_codes and does_nothing(self.graph, node)):
            result = self.codes[node.input]
        elif isinstance(node.op, IntLinear):
            result = self._linear(node)
        elif self.graph.tensors[node.input].grid:
            result = self._carry(node)
        else:
            result = self._float_on_codes(node) or self._in_float(node)
        if result:
            self.codes[node.output] = result

    def _quantize(self, node: Node) -> Codes | None:
        if node.input in self.codes:
            return self.codes[node.input]
        grid = self.graph.grid(node.output)
        label = self.wishes.label(node.output, grid)
        if pixels := self._pixels(node.input, grid):
            pixels.set_label(label)
            # XNNPACK has no QUANTIZE from uint8 to int8, and this detour is exact.
            x = self.file.add("DEQUANTIZE", [pixels], Value(node.name, pixels.dims, "float32"))
            y = Value(node.name, pixels.dims, "int8", label)
            return Codes(self.file.add("QUANTIZE", [x], y), grid)
        return kernels.quantize(self.file, self.reals[node.input], grid, label)

    def _pixels(self, tensor: str, grid: Grid) -> Value | None:
        """The uint8 input whose values are `tensor`'s codes already, if there is one."""
        scale, offset = np.ones(1), np.zeros(1)
        while affine := self.graph.producer(tensor, ops.Affine):
            scale, offset = scale * affine.op.scale, offset + scale * affine.op.offset
            tensor = affine.input
        x = self.reals[tensor] if tensor in self.graph.inputs else None
        if x is None or x.dtype != "uint8" or x.quantization or not np.all(scale > 0):
            return None
        return x if grids.is_same(grid, Grid.of(scale, -offset / scale)) else None

    def _linear(self, node: Node) -> Codes | None:
        op, output = node.op, self.graph.tensors[node.output]
        grid = output.grid if op.relu and output.grid else self.wishes.grid(node.output)
        source = self.graph.tensors[node.input].grid
        if source is None or grid is None:
            return self._float_linear(node)
        grid = grids.clipping(grid) if op.relu and not grid.has_zero_point(0) else grid
        x = self.codes[node.input]
        is_free = op.weights.shape[-2] == 1 or grids.is_proportional(x.grid.scale, source.scale)
        if not is_free or (op.linear.pads and not grids.is_centred(x.grid)):
            x = self.codes[node.input] = self._exact(node.input)
        if op.linear.pads and not grids.is_centred(x.grid):
            amounts = op.window.amounts(x.shape[1:-1])
            if amounts is None:
                return self._float_linear(node)
            x, op = self._pad(x, amounts), op.with_window(padding=((0, 0), (0, 0)))
        by_group = (x.grid.scale / source.scale).reshape(op.linear.groups, -1)[:, 0]
        op = replace(op, scale=op.scale * np.repeat(by_group, len(op.scale) // len(by_group)))
        op, x = merge_pixels(self.file, op, x)
        write = partial(kernels.linear, self.file, node.name, op, x, output.shape)
        if len(node.inputs) == 1:
            return write(grid, self.wishes.label(node.output, grid))
        y = Value(node.name, output.shape, "int8")
        summand = self.codes[node.inputs[1]]
        grid = self.graph.grid(node.output) if output.grid else grid
        return elementwise.add(self.file, summand, self.wishes.partial_range(node), write, y, grid)

    def _float_linear(self, node: Node) -> Codes | None:
        op, source = node.op, self.graph.tensors[node.input].grid
        output = self.graph.tensors[node.output]
        fitted = self._dynamic_input(node)
        if source is None:
            x = self.real(node.input)
        elif fitted:
            x = self.real(fitted)
        else:
            steps = Grid.of(1.0, source.zero_point)
            x = kernels.dequantize(self.file, Codes(self._exact(node.input).value, steps))
        y = Value(node.name, output.shape, "float32")
        self.pieces += float_linear(self.file, op, x, y, fitted is not None)
        if len(node.inputs) > 1:
            y = self._piece(node.name, ops.Add(), [y, self.real(node.inputs[1])], y)
        if output.grid:
            return kernels.quantize(self.file, y, output.grid)
        relu = ops.Activation("relu")
        self.reals[node.output] = self._piece(node.name, relu, [y], y) if op.relu else y
        return None

    def _dynamic_input(self, node: Node) -> str | None:
        """The floats behind the input, if they were scaled to fit int8 and a kernel can round."""
        quantize = self.graph.producer(node.input, Quantize)
        if quantize is None or node.op.linear.groups > 1:
            return None
        is_whole = grids.is_same(self.graph.grid(node.input), Grid.of(1.0, MIDDLE_CODE))
        return quantize.input if is_whole else None

    def _pad(self, x: Codes, amounts: ops.Amounts) -> Codes:
        if grids.is_centred(x.grid):
            x = kernels.with_true_zero(self.file, x)
            return Codes(kernels.pad(self.file, x.value, amounts), x.grid)
        # PAD has one fill value, and only in float does one stand for zero in every channel.
        padded = kernels.pad(self.file, kernels.dequantize(self.file, x), amounts)
        return kernels.quantize(self.file, padded, x.grid)

    def _carry(self, node: Node) -> Codes:
        op, shape = node.op, self.graph.tensors[node.output].shape
        if isinstance(op, ops.Concat):
            grid = self.graph.grid(node.output)
            label = self.wishes.label(node.output, grid)
            parts = [self._exact(tensor, label).value for tensor in node.inputs]
            y = Value(node.name, shape, "int8", label)
            return Codes(kernels.concat(self.file, parts, y), grid)
        if isinstance(op, ops.Move):
            return self._move(node, self.codes[node.input] if op.keeps_channels else None)
        x = self._exact(node.input)
        if isinstance(op, ops.Pad):
            return self._pad(x, op.amounts)
        return kernels.pool(self.file, op, x, shape)

    def _move(self, node: Node, x: Codes | None) -> Codes:
        x, output = x or self._exact(node.input), self.graph.tensors[node.output]
        y = known_move(self.file, node.op, x.value, output.shape)
        y = y or self._piece(node.name, node.op, [x.value], x.value.like(output.shape))
        return Codes(y, x.grid.channels(np.arange(output.channels) % len(x.grid.scale)))

    def _float_on_codes(self, node: Node) -> Codes | None:
        """A float op between int8 tensors, as int8 operators."""
        op, file = node.op, self.file
        is_wanted = node.output in self.wishes.feed_codes or isinstance(op, ops.Move)
        if not (is_wanted and self.codes.keys() >= set(node.inputs)):
            return None
        x, output = self.codes[node.input], self.graph.tensors[node.output]
        if isinstance(op, ops.Move) and (op.keeps_channels or grids.is_flat(x.grid)):
            return self._move(node, x)
        if isinstance(op, ops.Pad) and len(x.shape) == 4:
            return self._pad(kernels.with_true_zero(file, x), op.amounts)
        if isinstance(op, ops.Pool) and len(x.shape) == 4:
            return kernels.pool(file, op, x, output.shape)
        if isinstance(op, ops.Affine) and np.all((scale := x.grid.scale * op.scale) > 0):
            return Codes(x.value, Grid.of(scale, x.grid.zero_point - op.offset / scale))
        grid = self.wishes.grid(node.output)
        if grid is None and isinstance(op, ops.Activation):
            grid = grids.covering(elementwise.image(op, x.grid))
        if grid is None or not isinstance(op, ELEMENTWISE):
            return None
        if isinstance(op, ops.Affine):
            return kernels.regrid(file, x, grid, affine=op)
        if isinstance(op, ops.Activation):
            return elementwise.activation(file, op, x, grid)
        if isinstance(op, ops.GlobalMean):
            return means.mean(file, x, output.shape, grid)
        first, second = node.inputs if x.shape == output.shape else node.inputs[::-1]
        x, other, y = self.codes[first], self.codes[second], Value(node.name, output.shape, "int8")
        is_by_channel = len(x.grid.scale) == len(other.grid.scale)
        if isinstance(op, ops.Multiply):
            if is_by_channel and other.shape != x.shape:
                low, high = np.clip(
                    grids.reach(self.wishes.grid(second) or other.grid), *grids.reach(other.grid)
                )
                return elementwise.gated(file, x, other, (low, high), y, grid)
            return self._if_fine(elementwise.multiply(file, x, other, y, grids.reach(grid)), grid)
        if not is_by_channel:
            return None
        write = partial(kernels.regrid, file, other)
        return elementwise.add(file, x, grids.reach(other.grid), write, y, grid)

    def _if_fine(self, result: Codes, grid: Grid) -> Codes | None:
        """Two large factors leave MUL no choice of profile. If that is coarse, float is better."""
        is_fine = grids.coarseness(result.grid, grid) <= _COARSEST_PRODUCT
        return result if is_fine or self.wishes.integer_io else None

    def _in_float(self, node: Node) -> Codes | None:
        inputs = [self.real(tensor) for tensor in node.inputs]
        types = [self.graph.tensors[tensor] for tensor in node.outputs]
        if isinstance(node.op, ops.Move) and (
            moved := known_move(self.file, node.op, inputs[0], types[0].shape)
        ):
            self.reals[node.output] = moved
            return None
        outputs = [Value(node.name, tensor.shape, tensor.dtype) for tensor in types]
        self.pieces.append(Piece(node.name, partial(_evaluate, node.op), inputs, outputs))
        self.reals.update(zip(node.outputs, outputs, strict=True))
        return None

    def _piece(self, name: str, op: object, inputs: list[Value], template: Value) -> Value:
        y = template.like(template.dims, name)
        self.pieces.append(Piece(name, partial(_evaluate, op), inputs, [y]))
        return y


def _evaluate(op: object, *inputs: object) -> list[object]:
    return float_ops.evaluate(op, inputs)
