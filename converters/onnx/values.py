"""A tensor of the integer graph as it stands in the file, and the steps between its forms.

Integer kernels take one scale and zero point a tensor, and want the channels first. So codes
carry a nominal `Label` in place of their grid, and each value remembers its layout. A transpose
or a factor by channel is written only when a reader cannot do without it.
"""

from dataclasses import dataclass, field, replace
from typing import TypeVar, cast

import numpy as np

from kquant.converters.onnx.builder import Builder
from kquant.numerics import Grid


@dataclass(frozen=True)
class Label:
    """The scale and zero point of a QuantizeLinear or DequantizeLinear node."""

    scale: float
    zero_point: int

    @staticmethod
    def of(grid: Grid) -> "Label":
        """The grid itself, if its channels agree."""
        return Label(float(grid.scale.max()), int(np.median(grid.zero_point)))


@dataclass(frozen=True, eq=False)
class Codes:
    name: str
    rank: int
    channels_first: bool
    label: Label


@dataclass(frozen=True, eq=False)
class Real:
    """Stands for `name * scale + offset`, by channel. Integers and the like have no factors."""

    name: str
    rank: int
    channels_first: bool = False
    scale: np.ndarray = field(default_factory=lambda: np.ones(1))
    offset: np.ndarray = field(default_factory=lambda: np.zeros(1))
    is_dequantized: bool = False

    def affine(self, scale: np.ndarray, offset: np.ndarray) -> "Real":
        return replace(self, scale=self.scale * scale, offset=self.offset * scale + offset)


Value = TypeVar("Value", Codes, Real)


class Writer(Builder):
    """A builder that knows `Codes` and `Real`."""

    def quantize_linear(self, name: str, like: Codes | Real, label: Label) -> Codes:
        """Round the tensor `name`, which is laid out as `like` is."""
        codes = self.add("QuantizeLinear", name, *self._parameters(label))
        return Codes(codes, like.rank, like.channels_first, label)

    def dequantize_linear(self, x: Codes) -> str:
        return self.add("DequantizeLinear", x.name, *self._parameters(x.label))

    def quantize(self, x: Real, grid: Grid) -> Codes:
        label = Label.of(grid)
        scale = label.scale / grid.scale.astype(np.float64)
        x = x.affine(scale, (grid.zero_point - label.zero_point) * label.scale)
        return self.quantize_linear(self.settled(x), x, label)

    def dequantize(self, x: Codes, grid: Grid) -> Real:
        scale = grid.scale.astype(np.float64)
        offset = (x.label.zero_point - grid.zero_point) * scale
        name = self.dequantize_linear(x)
        return Real(
            name, x.rank, x.channels_first, scale / x.label.scale, offset, is_dequantized=True
        )

    def settled(self, x: Real) -> str:
        """The tensor with its factors applied."""
        name = x.name
        if not np.allclose(x.scale, 1, rtol=1e-7, atol=0):
            name = self.add("Mul", name, self._by_channel(x.scale, x))
        return self.add("Add", name, self._by_channel(x.offset, x)) if x.offset.any() else name

    def fenced(self, x: Real) -> str:
        """`settled`, for a layer that must stay in float.

        Runtimes quantize a layer with weights if they find it behind a DequantizeLinear.
        A Max that changes nothing keeps them from finding it.
        """
        name = self.settled(x)
        if not x.is_dequantized:
            return name
        return self.add("Max", name, self.constant(np.finfo(np.float32).min))

    def floats(self, x: Codes | Real) -> str:
        """The tensor as float ops take it. Codes stand for what their label says."""
        return self.dequantize_linear(x) if isinstance(x, Codes) else self.settled(x)

    def result(self, name: str, like: Value) -> Value:
        """The output of an op on `floats(like)`, in the same form."""
        if isinstance(like, Codes):
            return cast(Value, self.quantize_linear(name, like, like.label))
        return Real(name, like.rank, like.channels_first)

    def laid_out(self, x: Value, channels_first: bool) -> Value:
        if x.channels_first == channels_first or x.rank < 3:
            return x
        last: int = x.rank - 1
        order = [0, last, *range(1, last)] if channels_first else [0, *range(2, x.rank), 1]
        moved = replace(x, channels_first=channels_first)
        if isinstance(x, Codes):  # OpenVINO keeps a conv in int8 only right behind a Q and a DQ.
            return self.result(self.add("Transpose", self.floats(x), perm=order), moved)
        return replace(moved, name=self.add("Transpose", x.name, perm=order))

    def reshaped(self, x: Value, shape: str, rank: int) -> Value:
        x = self.laid_out(x, False)
        return self.result(self.add("Reshape", self.floats(x), shape), replace(x, rank=rank))

    def _parameters(self, label: Label) -> tuple[str, str]:
        return self.constant(label.scale), self.constant(label.zero_point, np.uint8)

    def _by_channel(self, vector: np.ndarray, x: Real) -> str:
        if np.all(vector == vector.flat[0]):
            return self.constant(vector.flat[0])
        shape = [1] * x.rank
        shape[1 if x.channels_first else -1] = -1
        return self.constant(vector.reshape(shape))
