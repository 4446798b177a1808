"""How much noise each layer alone puts on the outputs.

A layer answers for the roundings that keeping it in float would spare it: of its weights, of
its inputs, and of its output where no later int8 layer answers for that.
"""

from collections import defaultdict
from collections.abc import Sequence

import keras
import tensorflow as tf

from kquant import ops
from kquant.data import Batch
from kquant.layers.group import QuantizedGroup
from kquant.layers.simulation import Simulation
from kquant.layers.steps import StepLayer
from kquant.planner.cost import elements, multiply_accumulates
from kquant.tally import Tally, mean_ratio
from kquant.terminal import progress

WORK_LIMIT = 10**12
"""Multiply-accumulates for the whole ranking, which reruns half the model for each layer."""

FEWEST_SAMPLES = 4

Values = dict[str, tf.Tensor]


def work(simulation: Simulation, layer: StepLayer) -> int:
    """Multiply-accumulates for one sample; a layer that has none counts its output's elements."""
    head = layer.contents.nodes[0]
    return multiply_accumulates(simulation.graph, head) or elements(layer.contents.types[0].shape)


class Sensitivity:
    """Runs the model with one layer quantized at a time.

    Attributes:
        layers: The steps that round anything.
    """

    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation
        self._steps = [layer for _, layer in simulation.steps]
        self._last_reader = {t: layer for layer in self._steps for t in layer.contents.inputs}
        self._own_outputs = self._stored_for_float_readers()
        self.layers = [
            layer
            for layer in self._steps
            if isinstance(layer, QuantizedGroup) or self._own_outputs & set(layer.contents.outputs)
        ]

    def _stored_for_float_readers(self) -> set[str]:
        read_as_float = set(self._simulation.graph.outputs)
        for step, layer in reversed(self._simulation.steps):
            is_carrier = not isinstance(layer, QuantizedGroup)
            if step.mode != "static" or (is_carrier and layer.contents.outputs[0] in read_as_float):
                read_as_float.update(layer.contents.inputs)
        sites = self._simulation.plan.sites
        return {site.tensor for site in sites if site.role == "stored"} & read_as_float

    @property
    def affordable_samples(self) -> int:
        remaining = total = 0
        for layer in reversed(self._steps):
            remaining += work(self._simulation, layer)
            total += remaining if layer in self.layers else 0
        return max(WORK_LIMIT // max(total, 1), FEWEST_SAMPLES)

    def measure(self, batches: Sequence[Batch]) -> dict[StepLayer, float]:
        """For each layer, the outputs' ratio of noise to signal when it alone is quantized."""
        scored = self._simulation.scored
        tallies: dict[tuple[StepLayer, str], Tally] = defaultdict(Tally)
        with progress() as bars, keras.StatelessScope():  # Keeps added losses off the layers.
            task = bars.add_task("Ranking layers", total=len(batches) * len(self.layers))
            for batch in batches:
                inputs = zip(self._simulation.graph.inputs, batch, strict=True)
                values = {tensor: tf.constant(array) for tensor, array in inputs}
                expected = self._finished(dict(values), self._steps)
                for index, layer in enumerate(self._steps):
                    if layer in self.layers:
                        # The layers before this one are float, so their results are reused.
                        fork = {**values, **self._quantized(layer, values)}
                        actual = self._finished(fork, self._steps[index + 1 :])
                        for tensor in scored:
                            tallies[layer, tensor].add(expected[tensor], actual[tensor])
                        bars.advance(task)
                    self._finished(values, [layer])
        return {layer: mean_ratio(tallies[layer, t] for t in scored) for layer in self.layers}

    def _finished(self, values: Values, steps: Sequence[StepLayer]) -> Values:
        """Run `steps` in float, and drop from `values` what no later step reads."""
        for layer in steps:
            values.update(_in_float(layer, values))
            for tensor in set(layer.contents.inputs).difference(self._simulation.scored):
                if self._last_reader[tensor] is layer:
                    del values[tensor]
        return values

    def _quantized(self, layer: StepLayer, values: Values) -> Values:
        contents = layer.contents
        if isinstance(layer, QuantizedGroup):
            inputs = [values[tensor] for tensor in contents.inputs]
            if layer.mode == "static":
                inputs = list(map(self._rounded, contents.inputs, inputs))
            outputs = layer(inputs)
            if isinstance(contents.nodes[-1].op, ops.Activation):  # It may be left to saturation.
                outputs = contents.calls[-1](outputs)
            results = dict(zip(contents.outputs, outputs, strict=True))
        else:
            results = _in_float(layer, values)
        return {t: self._rounded(t, y) if t in self._own_outputs else y for t, y in results.items()}

    def _rounded(self, tensor: str, x: tf.Tensor) -> tf.Tensor:
        grid, shift = self._simulation.grids.grid(tensor), self._simulation.grids.shift(tensor)
        return tf.constant(
            grid.dequantize(grid.quantize((x if shift is None else x + shift).numpy()))
        )


def _in_float(layer: StepLayer, values: Values) -> Values:
    known = {tensor: values[tensor] for tensor in layer.contents.inputs}
    for node, call in zip(layer.contents.nodes, layer.contents.calls, strict=True):
        known.update(zip(node.outputs, call([known[t] for t in node.inputs]), strict=True))
    return {tensor: known[tensor] for tensor in layer.contents.outputs}
