"""The layers of a quantize-aware model: one for each step of the plan."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from kquant.graph import Node, Tensor
from kquant.layers.batch_norm import BatchNormCall
from kquant.layers.calls import Call
from kquant.layers.grids import Grids
from kquant.layers.rounding import round_through
from kquant.layers.state import StatefulLayer, is_set
from kquant.planner.chains import Chain


class Contents:
    """A step's nodes and calls, in an object that Keras neither tracks nor saves."""

    def __init__(self, nodes: Sequence[Node], calls: Sequence[Call], types: Sequence[Tensor]):
        self.nodes, self.calls, self.types = tuple(nodes), tuple(calls), tuple(types)
        summand = Chain.of(self.nodes).summand
        self.inputs = (*self.nodes[0].inputs, *([summand] if summand else []))
        self.outputs = self.nodes[-1].outputs


class StepLayer(StatefulLayer):
    """Runs one traced node as the float model does.

    Attributes:
        members: The original layers.
        norm_frozen: Present where there is a batch norm; stops its statistics from moving.
    """

    def __init__(self, contents: Contents, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.contents = contents
        self.members = [call.layer for call in contents.calls if call.layer is not None]
        has_norm = any(isinstance(call, BatchNormCall) for call in contents.calls)
        self.norm_frozen = self.add_state("norm_frozen") if has_norm else None
        self.supports_masking = True
        self.built = True

    def call(self, inputs: list[tf.Tensor], training: bool | None = None) -> list[tf.Tensor]:
        (call,) = self.contents.calls
        if isinstance(call, BatchNormCall) and call.is_live(training):
            x = tf.cast(inputs[0], tf.float32)
            return [call.train(is_set(self.norm_frozen), x, lambda: call([x])[0])]
        return call(inputs, training)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        """Tracing made masks into ordinary inputs."""

    def compute_output_spec(self, inputs: Any, training: Any = None) -> list[keras.KerasTensor]:
        return [keras.KerasTensor(tensor.shape, tensor.dtype) for tensor in self.contents.types]


class AveragePoolOnCodes(StepLayer):
    """Average pooling whose result is rounded to its input's grid."""

    def __init__(self, contents: Contents, grids: Grids, **kwargs: Any) -> None:
        super().__init__(contents, **kwargs)
        self.grids = grids

    def call(self, inputs: list[tf.Tensor], training: bool | None = None) -> list[tf.Tensor]:
        tensor = self.contents.nodes[0].input
        scale, zero_point = self.grids.scale(tensor), self.grids.zero_point(tensor)
        # Means of a few codes often tie, so they are taken of exact integers.
        (mean,) = self.contents.calls[0]([round_through(inputs[0] / scale) + zero_point])
        return [(round_through(mean) - zero_point) * scale]
