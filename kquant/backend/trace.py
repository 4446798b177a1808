"""A user's model as a flat graph that can run."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from kquant.backend.calls import Call
from kquant.core import Graph, Interface, Node
from kquant.core.config import Origin


@dataclass(frozen=True, eq=False)
class Trace:
    """What the tracer makes of a model.

    Attributes:
        model: The float model, whose variables the calls read.
        graph: Its tensors are named after the layers that write them, as stored files need.
        calls: How each node runs in float.
        origins: For each node in turn, the layers that it came from.
        results: For each layer, by `id`, the tensors of its first call.
    """

    model: keras.Model
    graph: Graph
    interface: Interface
    calls: Mapping[Node, Call]
    origins: Sequence[Origin]
    results: Mapping[int, tuple[str, ...]]

    def run(
        self,
        inputs: Sequence[tf.Tensor],
        watched: Collection[str] = (),
        watch: Callable[[str, tf.Tensor], None] = lambda tensor, value: None,
    ) -> list[tf.Tensor]:
        """The float outputs at inference. `watch` sees each `watched` tensor."""

        def seen(tensors: Sequence[str], values: Sequence[Any]) -> Sequence[Any]:
            for tensor, value in zip(tensors, values, strict=True):
                if tensor in watched:
                    watch(tensor, value)
            return values

        with keras.StatelessScope():  # Keeps added losses off the layers.
            fed = seen(self.graph.inputs, inputs)
            return self.graph.run(fed, lambda node, x: seen(node.outputs, self.calls[node](x)))
