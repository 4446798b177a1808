"""The ops that only the integer graph has. The others are in `kquant.ops`.

In the integer graph a tensor with a `grid` holds uint8 codes. Pad, Pool, Move and Concat run on
codes or on floats. Activation, Affine, Add, Multiply, GlobalMean and Opaque run on floats only.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kquant import ops
from kquant.graph import Graph, Node
from kquant.numerics import Grid

LARGEST_BIAS = 2.0**30
"""In units of the weights' scale. The rest of int32 is left for the sum."""


@dataclass(frozen=True)
class Quantize:
    """Float to codes, on the output's grid."""


@dataclass(frozen=True)
class Dequantize:
    """Codes to float. Each reader has its own, so that it can fuse with that reader."""


@dataclass(frozen=True, eq=False)
class IntLinear:
    """A conv, dense or embedding layer with int8 weights, and all that is fused onto it.

        y = relu(linear(x - zero_point, weights) * scale + bias + summand)

    The input's scales are already inside `weights`, and padding adds `x - zero_point = 0`.
    A float `x` (weights-only) has no zero point. The optional second input is the summand, as
    codes whose scales are a constant multiple of the output's. `y` is rounded to the output's
    grid if it has one; under `relu` that grid's zero point is 0.

    An embedding's `scale` has one entry for each token, and its bias is zero.

    Attributes:
        weights: int8, laid out as `ops.Linear` describes.
        scale: Positive, and large enough that `bias / scale` fits in int32.
        partial: A grid for the value before the summand is added, with the same proportions.
        input_scale: Where the cost rule leaves `x` in float: the scales that are inside `weights`
            and must be divided out, laid over the kernel. Only oneDNN exports have these.
    """

    linear: ops.Linear
    weights: np.ndarray
    scale: np.ndarray
    bias: np.ndarray
    relu: bool = False
    partial: Grid | None = None
    input_scale: np.ndarray | None = None

    @staticmethod
    def of(
        linear: ops.Linear,
        codes: np.ndarray,
        scale: np.ndarray,
        bias: np.ndarray,
        relu: bool = False,
    ) -> "IntLinear":
        """From scales of any sign and size.

        A negative one flips its channel. A channel too faint for its bias gets a coarser scale,
        whose rounding is tiny beside that bias.
        """
        fitting = np.maximum(np.abs(scale), np.maximum(np.abs(bias) / LARGEST_BIAS, 1e-30))
        weights, changed = codes.astype(np.int8), fitting != scale
        weights[..., changed] = np.rint(codes[..., changed] * (scale / fitting)[changed])
        return IntLinear(linear, weights, fitting.astype(np.float32), bias.astype(np.float32), relu)

    @property
    def window(self) -> ops.Window:
        assert self.linear.window is not None, f"a {self.linear.kind} layer has no window"
        return self.linear.window

    def with_window(self, **changes: Any) -> "IntLinear":
        window = replace(self.window, **changes)
        return replace(self, linear=replace(self.linear, window=window))

    def with_weights(self, weights: np.ndarray, **changes: Any) -> "IntLinear":
        """New weights, and the changes to the layer's geometry that go with them."""
        linear = replace(self.linear, kernel_shape=weights.shape, **changes)
        return replace(self, linear=linear, weights=np.ascontiguousarray(weights))

    def response(self, by_input_channel: np.ndarray) -> np.ndarray:
        """Each output's integer sum where every input holds its channel's constant."""
        *_, inputs, outputs = self.weights.shape
        taps = self.weights.reshape(-1, inputs, outputs).sum(0, np.int32)
        groups = self.linear.groups
        values = by_input_channel.astype(np.float64).reshape(groups, inputs)
        return np.einsum("igo,gi->go", taps.reshape(inputs, groups, -1), values).ravel()


def resource_users(graph: Graph) -> list[Node]:
    """The nodes that need a lookup table, or keep a state between calls."""
    return [n for n in graph.nodes if isinstance(n.op, ops.Opaque) and n.op.resources]


def is_int8_linear(graph: Graph, node: Node, *kinds: ops.LinearKind) -> bool:
    """Whether `node` is an IntLinear that reads codes, and of one of `kinds` if any are given."""
    return (
        isinstance(node.op, IntLinear)
        and (not kinds or node.op.linear.kind in kinds)
        and graph.tensors[node.input].grid is not None
    )


def is_int8_conv(graph: Graph, node: Node) -> bool:
    """Whether `node` is a plain or depthwise conv that reads codes."""
    return is_int8_linear(graph, node, "conv", "depthwise")
