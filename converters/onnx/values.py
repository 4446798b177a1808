"""A tensor of the integer graph as it stands in the file, and the steps between its forms.

Integer kernels want the channels first, so each value remembers its layout. A transpose or a factor
by channel is written only when a reader cannot do without it.
"""

from dataclasses import dataclass, field, replace
from typing import TypeVar, cast

import numpy as np
import onnx_ir as ir

from kquant.converters.fitting import DeclaredQParams
from kquant.converters.onnx.builder import Builder
from kquant.core import QParams


@dataclass(frozen=True, eq=False)
class QTensor:
    """A uint8 tensor. See `kquant.converters.fitting` for what is `declared`."""

    value: ir.Value
    rank: int
    channels_first: bool
    declared: DeclaredQParams


@dataclass(frozen=True, eq=False)
class Real:
    """Stands for `value * scale + offset`, by channel. Integers and the like have no factors."""

    value: ir.Value
    rank: int
    channels_first: bool = False
    scale: np.ndarray = field(default_factory=lambda: np.ones(1))
    offset: np.ndarray = field(default_factory=lambda: np.zeros(1))
    is_dequantized: bool = False
    is_offset_small: bool = False

    def affine(self, scale: np.ndarray, offset: np.ndarray) -> "Real":
        return replace(self, scale=self.scale * scale, offset=self.offset * scale + offset)


Form = TypeVar("Form", QTensor, Real)


class Writer(Builder):
    """A builder that knows `QTensor` and `Real`."""

    def quantize_linear(
        self, value: ir.Value, like: QTensor | Real, declared: DeclaredQParams
    ) -> QTensor:
        """Round the tensor `value`, which is laid out as `like` is."""
        qvalues = self.add("QuantizeLinear", value, *self._parameters(declared))
        return QTensor(qvalues, like.rank, like.channels_first, declared)

    def dequantize_linear(self, x: QTensor) -> ir.Value:
        return self.add("DequantizeLinear", x.value, *self._parameters(x.declared))

    def quantize(self, x: Real, qparams: QParams) -> QTensor:
        declared = DeclaredQParams.of(qparams)
        scale = declared.scale / qparams.scale.astype(np.float64)
        x = x.affine(scale, (qparams.zero_point - declared.zero_point) * declared.scale)
        return self.quantize_linear(self.settled(x), x, declared)

    def dequantize(self, x: QTensor, qparams: QParams) -> Real:
        scale = qparams.scale.astype(np.float64)
        offset = (x.declared.zero_point - qparams.zero_point) * scale
        value = self.dequantize_linear(x)
        return Real(
            value,
            x.rank,
            x.channels_first,
            scale / x.declared.scale,
            offset,
            is_dequantized=True,
            is_offset_small=True,
        )

    def settled(self, x: Real) -> ir.Value:
        """The tensor with its factors applied."""
        value = x.value
        if not np.allclose(x.scale, 1, rtol=1e-7, atol=0):
            value = self.add("Mul", value, self._by_channel(x.scale, x))
        return self.add("Add", value, self._by_channel(x.offset, x)) if x.offset.any() else value

    def fenced(self, x: Real) -> ir.Value:
        """`settled`, for a layer that must stay in float.

        Runtimes quantize a layer with weights if they find it behind a DequantizeLinear.
        A Max that changes nothing keeps them from finding it.
        """
        value = self.settled(x)
        if not x.is_dequantized:
            return value
        return self.add("Max", value, self.constant(np.finfo(np.float32).min))

    def floats(self, x: QTensor | Real) -> ir.Value:
        """The tensor as float ops take it. A quantized one goes by its declared qparams."""
        return self.dequantize_linear(x) if isinstance(x, QTensor) else self.settled(x)

    def result(self, value: ir.Value, like: Form) -> Form:
        """The output of an op on `floats(like)`, in the same form."""
        if isinstance(like, QTensor):
            return cast(Form, self.quantize_linear(value, like, like.declared))
        return Real(value, like.rank, like.channels_first)

    def laid_out(self, x: Form, channels_first: bool) -> Form:
        if x.channels_first == channels_first or x.rank < 3:
            return x
        last: int = x.rank - 1
        order = [0, last, *range(1, last)] if channels_first else [0, *range(2, x.rank), 1]
        moved = replace(x, channels_first=channels_first)
        if isinstance(x, QTensor):  # OpenVINO keeps a conv in int8 only right behind a Q and a DQ.
            return self.result(self.add("Transpose", self.floats(x), perm=order), moved)
        return replace(moved, value=self.add("Transpose", x.value, perm=order))

    def reshaped(self, x: Form, shape: ir.Value, rank: int) -> Form:
        x = self.laid_out(x, False)
        return self.result(self.add("Reshape", self.floats(x), shape), replace(x, rank=rank))

    def _parameters(self, declared: DeclaredQParams) -> tuple[ir.Value, ir.Value]:
        return self.constant(declared.scale), self.constant(declared.zero_point, np.uint8)

    def _by_channel(self, vector: np.ndarray, x: Real) -> ir.Value:
        if np.all(vector == vector.flat[0]):
            return self.constant(vector.flat[0])
        shape = [1] * x.rank
        shape[1 if x.channels_first else -1] = -1
        return self.constant(vector.reshape(shape))
