"""The operations that kquant understands. Layout is always channels-last."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

Amounts = tuple[tuple[int, int], ...]
"""Elements added before and after, for each spatial axis."""

LinearKind = Literal["conv", "depthwise", "transposed", "dense", "embedding"]


@dataclass(frozen=True)
class Window:
    """How a kernel slides over the spatial axes."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: Literal["same"] | Amounts

    @staticmethod
    def pointwise(rank: int) -> "Window":
        return Window((1,) * rank, (1,) * rank, (1,) * rank, ((0, 0),) * rank)

    @property
    def spans(self) -> tuple[int, ...]:
        """The kernel's extent once dilated."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.size, self.dilations, strict=True))

    @property
    def pads(self) -> bool:
        """Whether the kernel can reach past the input's border."""
        if self.padding == "same":
            return any(k > 1 for k in self.size)
        return any(before or after for before, after in self.padding)

    @property
    def pads_explicitly(self) -> bool:
        return self.pads and self.padding != "same"

    def amounts(self, lengths: tuple[int | None, ...]) -> Amounts | None:
        """The padding on an input of these spatial lengths; None if it needs an unknown one."""
        if self.padding != "same":
            return self.padding
        amounts = []
        for length, span, stride in zip(lengths, self.spans, self.strides, strict=True):
            if length is None and stride > 1 and span > 1:
                return None
            total = max(span - ((length or 0) % stride or stride), 0)
            amounts.append((total // 2, total - total // 2))
        return tuple(amounts)


@dataclass(frozen=True)
class Linear:
    """A layer with a kernel, which is seen as (*window, inputs of one group, outputs).

    A depthwise conv has one group for each input channel. An embedding has no window, and
    its kernel is the table transposed, so that each token gets a scale of its own.
    """

    kind: LinearKind
    kernel_shape: tuple[int, ...]
    window: Window | None = None
    groups: int = 1

    @property
    def pads(self) -> bool:
        return self.kind == "transposed" or (self.window is not None and self.window.pads)

    @property
    def fan_in(self) -> int:
        return math.prod(self.kernel_shape[:-1])


@dataclass(frozen=True, eq=False)
class Affine:
    """`x * scale + offset` by channel. The factors are None while training can change them."""

    scale: np.ndarray | None = None
    offset: np.ndarray | None = None
    is_batch_norm: bool = False


@dataclass(frozen=True)
class Activation:
    """A function from `keras.activations`; "gelu_tanh" is the approximate gelu."""

    name: str
    slope: float = 0.0

    @property
    def is_clip(self) -> bool:
        """Whether saturating an unsigned output computes it."""
        return self.name in ("relu", "relu6")

    @property
    def live_range(self) -> tuple[float, float]:
        """Outside this range of inputs the function is flat, or as good as flat."""
        return _LIVE_RANGES.get(self.name, (-math.inf, math.inf))


_LIVE_RANGES = {
    "relu": (0.0, math.inf),
    "relu6": (0.0, 6.0),
    "hard_swish": (-3.0, math.inf),
    "hard_sigmoid": (-3.0, 3.0),
    "swish": (-9.0, math.inf),
    "gelu": (-4.0, math.inf),
    "gelu_tanh": (-4.0, math.inf),
    "sigmoid": (-9.0, 9.0),
    "tanh": (-4.5, 4.5),
}


@dataclass(frozen=True)
class Add:
    """The sum of two tensors, with broadcasting."""


@dataclass(frozen=True)
class Multiply:
    """The product of two tensors, with broadcasting."""


@dataclass(frozen=True)
class GlobalMean:
    """The mean over all spatial axes."""

    keepdims: bool


@dataclass(frozen=True)
class Pad:
    """Real zeros around the spatial axes."""

    amounts: Amounts


@dataclass(frozen=True)
class Pool:
    """Max or average pooling. Padding never wins a max and never counts in an average."""

    kind: Literal["max", "average"]
    window: Window


@dataclass(frozen=True)
class Concat:
    """Concatenation along the channels."""


@dataclass(frozen=True)
class Identity:
    """Does nothing at inference, as dropout does."""


@dataclass(frozen=True, eq=False)
class Move:
    """Rearranges or selects elements and computes nothing, so it works on codes as on floats.

    Attributes:
        function: The move, as TensorFlow ops that take any dtype.
        keeps_channels: Output channel `c` comes from input channel `c % input channels`.
        is_reshape: The elements keep their order.
        is_transpose: The axes change places.
    """

    function: Callable[[Any], Any]
    keeps_channels: bool
    is_reshape: bool = False
    is_transpose: bool = False


@dataclass(frozen=True, eq=False)
class Opaque:
    """Anything else. It runs in float, and `reason` says why.

    Attributes:
        is_light: Bound by memory traffic, so it is worth compiling with its neighbours.
        only_moves: Like a `Move`, but with several outputs.
        function: In the integer graph: TensorFlow ops with the weights frozen in, which take
            one argument for each input and return a list of outputs.
        has_weights: Whether `function` holds any.
        resources: The lookup tables and state variables that `function` uses.
    """

    reason: str
    is_light: bool = False
    function: Callable[..., list[Any]] | None = None
    only_moves: bool = False
    has_weights: bool = False
    resources: tuple[Any, ...] = ()
