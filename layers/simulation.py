"""Builds the layers that a plan calls for, and runs them."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from kquant import ops
from kquant.config import Config
from kquant.graph import Graph, Node
from kquant.layers.calls import Call
from kquant.layers.fake_quantize import MEASURED, FakeQuantize, Family
from kquant.layers.grids import Grids
from kquant.layers.group import QuantizedGroup
from kquant.layers.records import CalibrationRecord, InputRange
from kquant.layers.steps import AveragePoolOnCodes, Contents, StepLayer
from kquant.layers.weights import WeightQuantizer
from kquant.plan import Plan, Step
from kquant.planner.chains import Chain

RunStep = Callable[[StepLayer, list[Any]], Sequence[Any]]


class Simulation:
    """The inside of a quantize-aware model.

    Attributes:
        steps: Each step of the plan, with its layer.
        quantizers: The quantizer of each site, by tensor.
        scored: The tensors whose noise counts: the outputs, but logits for probabilities.
    """

    def __init__(
        self,
        graph: Graph,
        calls: Mapping[Node, Call],
        plan: Plan,
        config: Config,
        input_names: Sequence[str],
    ) -> None:
        self.graph, self.calls, self.plan, self.config = graph, calls, plan, config
        self._names = Counter(input_names)
        self.quantizers: dict[str, FakeQuantize] = {}
        self.grids = Grids(graph, self.quantizers)
        self.input_ranges = [InputRange(name=self._unique(f"{n}_range")) for n in input_names]
        for layer, tensor in zip(self.input_ranges, graph.inputs, strict=True):
            layer.build(graph.tensors[tensor].shape)
        self.scored = tuple(dict.fromkeys(_before_decision(graph, y) for y in graph.outputs))
        self.record = CalibrationRecord(name="calibration")
        self._build_quantizers(dict(zip(graph.inputs, input_names, strict=True)))
        self.steps = [(step, self._build_step(step)) for step in plan.steps]

    @property
    def groups(self) -> list[QuantizedGroup]:
        return [layer for _, layer in self.steps if isinstance(layer, QuantizedGroup)]

    @property
    def evidence(self) -> float:
        """Where the least founded range came from: `UNSET`, `ASSUMED` or `MEASURED`."""
        return min((q.evidence.numpy() for q in self.quantizers.values()), default=MEASURED)

    @property
    def variables(self) -> list[keras.Variable]:
        """All that calibration decides: every variable but those of the original layers."""
        layers = [self.record, *self.input_ranges, *self.quantizers.values()]
        layers += [group.weight_quantizer for group in self.groups]
        own = [variable for layer in layers for variable in layer.weights]
        return own + [group.correction for group in self.groups]

    def _unique(self, name: str) -> str:
        name = re.sub(r"[^\w.-]", "_", name.replace("/", "."), flags=re.ASCII)  # A scope name.
        name = name if name[:1].isalnum() else f"x{name}"
        self._names[name] += 1
        return name if self._names[name] == 1 else self._unique(f"{name}_{self._names[name]}")

    def _build_quantizers(self, input_names: Mapping[str, str]) -> None:
        for site in self.plan.sites:
            producer = self.graph.producer(site.tensor)
            name = producer.name if producer else input_names[site.tensor]
            quantizer = self.quantizers[site.tensor] = FakeQuantize(
                learn_step=self.config.learn_steps,
                site=site,
                family=self.quantizers[site.follows].family if site.follows else Family(),
                name=self._unique(f"{name}_quantizer"),
            )
            quantizer.build(self.graph.tensors[site.tensor].shape)

    def _build_step(self, step: Step) -> StepLayer:
        nodes = tuple(self.graph.nodes[index] for index in step.nodes)
        types = [self.graph.tensors[tensor] for tensor in nodes[-1].outputs]
        contents = Contents(nodes, [self.calls[node] for node in nodes], types)
        op, name = nodes[0].op, self._unique(nodes[-1].name)
        if isinstance(op, ops.Pool) and op.kind == "average" and step.mode == "static":
            return AveragePoolOnCodes(contents, self.grids, name=name)
        if not isinstance(op, ops.Linear) or step.mode == "float":
            return StepLayer(contents, name=name)
        chain = Chain.of(nodes)
        weights = WeightQuantizer(
            op.kernel_shape,
            step.weight_bits,
            step.per_channel,
            has_nudges=self.config.compensated_rounding and step.mode == "static",
            learn_step=self.config.learn_steps,
            name="weight_quantizer",
        )
        partial = self.quantizers[chain.partial] if chain.partial else None
        output = self.quantizers.get(chain.output)
        saturates = output is not None and output.site.role == "stored" and output.site.rounds
        return QuantizedGroup(
            contents, step.mode, weights, self.grids, partial, saturates, name=name
        )

    def run(
        self,
        inputs: Sequence[Any],
        run_step: RunStep = lambda layer, values: layer(values),
        quantize: Callable[[FakeQuantize, Any], Any] = lambda layer, value: layer(value),
        keep: Collection[str] = (),
    ) -> dict[str, Any]:
        """Call each layer in turn, on symbolic or real tensors, and return the outputs and
        the tensors to `keep`, by id.

        The two hooks let calibration and diagnosis watch or replace any part.
        """
        real: dict[str, Any] = {}
        rounded: dict[str, Any] = {}

        def define(tensor: str, value: Any) -> None:
            quantizer = self.quantizers.get(tensor)
            rounded[tensor] = quantize(quantizer, value) if quantizer else value
            is_shared = quantizer is not None and quantizer.site.role == "shared"
            real[tensor] = value if is_shared else rounded[tensor]

        for tensor, watch, value in zip(self.graph.inputs, self.input_ranges, inputs, strict=True):
            define(tensor, watch(value))
        unread = Counter(tensor for _, layer in self.steps for tensor in layer.contents.inputs)
        for step, layer in self.steps:
            source = rounded if step.mode == "static" else real
            results = run_step(layer, [source[tensor] for tensor in layer.contents.inputs])
            for tensor, value in zip(layer.contents.outputs, results, strict=True):
                define(tensor, value)
            for tensor in layer.contents.inputs:
                unread[tensor] -= 1
                if not (unread[tensor] or tensor in keep or tensor in self.graph.outputs):
                    del real[tensor], rounded[tensor]
        return real

    def run_float(
        self,
        inputs: Sequence[tf.Tensor],
        watched: Collection[str] = (),
        watch: Callable[[str, tf.Tensor], None] = lambda tensor, value: None,
    ) -> list[tf.Tensor]:
        """The outputs of the original model at inference. `watch` sees each `watched` tensor."""
        graph, values = self.graph, {}

        def define(tensors: Sequence[str], results: Sequence[tf.Tensor]) -> None:
            for tensor, value in zip(tensors, results, strict=True):
                values[tensor] = value
                if tensor in watched:
                    watch(tensor, value)

        with keras.StatelessScope():  # Keeps added losses off the layers.
            define(graph.inputs, inputs)
            for node in graph.nodes:
                define(node.outputs, self.calls[node]([values[tensor] for tensor in node.inputs]))
                for tensor in set(node.inputs).difference(graph.outputs):
                    if graph.readers(tensor)[-1] is node:
                        del values[tensor]
        return [values[tensor] for tensor in graph.outputs]

    def predict(
        self, inputs: Sequence[tf.Tensor], tensors: Sequence[str] = (), **hooks: Any
    ) -> list[tf.Tensor]:
        """The simulated outputs at inference, or else `tensors`. No recurrent state moves."""
        with keras.StatelessScope():
            values = self.run(inputs, keep=tensors, **hooks)
        return [values[tensor] for tensor in tensors or self.graph.outputs]


def _before_decision(graph: Graph, tensor: str) -> str:
    """Step back over a softmax or an argmax, which hide most of an error and magnify the rest."""
    while node := graph.producer(tensor, ops.Opaque):
        if graph.tensors[tensor].dtype == "float32" and not node.op.reason.lower().endswith(
            "softmax"
        ):
            break
        tensor = node.input
    return tensor
