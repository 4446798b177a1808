"""A fused group, simulated with one convolution and the export's own integer weights."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from kquant import float_ops, ops
from kquant.layers.batch_norm import BatchNormCall
from kquant.layers.calls import AffineCall, Call, LinearCall
from kquant.layers.fake_quantize import FakeQuantize
from kquant.layers.grids import Grids
from kquant.layers.rounding import round_through
from kquant.layers.state import is_set
from kquant.layers.steps import Contents, StepLayer
from kquant.layers.weights import WeightQuantizer


class QuantizedGroup(StepLayer):
    """A conv, dense or embedding layer and the layers fused onto it.

    It takes the input and, if the group adds a residual, the summand. The quantizer of its
    output is the next layer.

    Symmetric rounding by output channel commutes with batch-norm folding. So the raw kernel is
    quantized, and its codes are the same whether the batch norm runs after it or is folded in.

    Attributes:
        correction: What calibration adds to the bias to remove the mean error.
        partial: The quantizer of the conv's result before the residual is added.
    """

    def __init__(
        self,
        contents: Contents,
        mode: str,
        weight_quantizer: WeightQuantizer,
        grids: Grids,
        partial: FakeQuantize | None,
        saturates: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(contents, **kwargs)
        self.mode = mode
        self.weight_quantizer = weight_quantizer
        self.grids = grids
        self.partial = partial
        self.saturates = saturates
        self.correction = self.add_state("correction", self.linear.op.kernel_shape[-1:])

    @property
    def linear(self) -> LinearCall:
        head = self.contents.calls[0]
        assert isinstance(head, LinearCall)
        return head

    @property
    def affines(self) -> list[AffineCall]:
        return [call for call in self.contents.calls if isinstance(call, AffineCall)]

    def input_fold(self) -> tf.Tensor:
        """The input's scales, laid over the kernel: integer weights multiply codes."""
        if self.mode != "static":
            return tf.ones(1)
        return float_ops.over_kernel(self.linear.op, self.grids.scale(self.contents.nodes[0].input))

    def fold(self) -> tf.Tensor:
        """What the kernel is multiplied by before it is rounded."""
        if self.weight_quantizer.per_channel:
            return self.input_fold()
        return self.input_fold() * _composed(self.affines)[0]

    def kernel(self, training: Any = False) -> tf.Tensor:
        """The kernel as rounded, in the float kernel's units."""
        learns = float(self.linear.layer.trainable)
        return self.weight_quantizer.simulate(self.linear.kernel(), self.fold(), training, learns)

    def raw_bias(self, kernel: tf.Tensor) -> tf.Tensor:
        """The bias before any folding."""
        bias = self.linear.bias() + self.correction
        shift = self.grids.shift(self.contents.nodes[0].input) if self.mode == "static" else None
        if shift is None or self.linear.op.kind == "transposed":
            return bias
        shifted = kernel * float_ops.over_kernel(self.linear.op, shift)
        return bias - tf.reduce_sum(shifted, list(range(kernel.shape.rank - 1)))

    def integer_form(self) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Integer weights, and the scale and bias that turn their sums into real values."""
        codes, step = self.weight_quantizer.codes(self.linear.kernel(), self.fold())
        scale, offset = _composed(self.affines)
        bias = self.raw_bias(codes * step * tf.math.reciprocal_no_nan(self.fold()))
        step = step * scale if self.weight_quantizer.per_channel else step
        return codes, step * tf.ones_like(bias), bias * scale + offset

    def call(self, inputs: list[tf.Tensor], training: bool | None = None) -> list[tf.Tensor]:
        return [self.finish(self.project(inputs[0], training), inputs[1:], training)]

    def dynamic_scale(self, x: tf.Tensor) -> tf.Tensor:
        return tf.stop_gradient(float_ops.dynamic_scale(x, by_row=self.linear.op.kind == "dense"))

    def project(self, x: tf.Tensor, training: Any = False) -> tf.Tensor:
        """The linear layer and the affine layers after it."""
        if self.mode == "dynamic":
            scale = self.dynamic_scale(x)
            x = round_through(x / scale) * scale
        kernel = self.kernel(training)
        if self.linear.op.kind == "embedding":
            return self.linear.apply(x, kernel, training)
        bias, affines = self.raw_bias(kernel), self.affines
        norm = next((call for call in affines if isinstance(call, BatchNormCall)), None)
        if norm is None or not norm.is_live(training):
            scale, offset = _composed(affines)
            y = self.linear.apply(x, kernel * scale if affines else kernel, training)
            return tf.nn.bias_add(y, bias * scale + offset)
        frozen, at = is_set(self.norm_frozen), affines.index(norm)
        scale, offset = _composed(affines[:at])
        bias = bias * scale + offset
        norm_scale, norm_offset = norm.factors()
        y = self.linear.apply(x, kernel * (scale * tf.where(frozen, norm_scale, 1.0)), training)
        y = norm.train(frozen, y, lambda: tf.nn.bias_add(y, bias * norm_scale + norm_offset), bias)
        return _run(affines[at + 1 :], y, training)

    def finish(self, y: tf.Tensor, summand: Sequence[tf.Tensor], training: Any) -> tf.Tensor:
        """Dropout, the residual add and the relu."""
        for call in self.contents.calls[1 + len(self.affines) :]:
            if isinstance(call.op, ops.Add) and self.partial is not None:
                y = self.partial(y, training=training)
                if self.linear.op.kind == "depthwise":  # Or Grappler fuses the add, and fails.
                    y = tf.ensure_shape(y, y.shape)
                y += summand[0]
            elif not (isinstance(call.op, ops.Activation) and self.saturates):
                y = _run([call], y, training)
        return y


def _run(calls: Sequence[Call], x: tf.Tensor, training: Any) -> tf.Tensor:
    for call in calls:
        (x,) = call([x], training)
    return x


def _composed(affines: Sequence[AffineCall]) -> tuple[tf.Tensor, tf.Tensor]:
    """The one scale and offset that several come to."""
    scale, offset = affines[0].factors() if affines else (tf.ones(1), tf.zeros(1))
    for affine in affines[1:]:
        factor, term = affine.factors()
        scale, offset = scale * factor, offset * factor + term
    return scale, offset
