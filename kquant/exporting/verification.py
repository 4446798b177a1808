"""Runs a written export against the simulation.

Two correct runtimes differ wherever a value falls near a rounding tie, and a deep network
amplifies that up to the size of its quantization noise. So the bar is set by how far the
simulation moves from itself when its own ties are disturbed.
"""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from kquant.core import KQuantError, TensorSpec, first_line
from kquant.core.cost import elements
from kquant.core.metrics import sqnr, where_finite
from kquant.core.synthetic import made_up
from kquant.layers.group import QuantizedGroup
from kquant.layers.quantizers.activations import FakeQuantize
from kquant.layers.records import InputRange
from kquant.layers.simulation import Simulation
from kquant.layers.steps import StepLayer
from kquant.runtime.loading import LoadedModel

ENOUGH = 30.0
"""In dB. Agreement this close always passes."""

MARGIN = 12.0
"""In dB. How much further off than the disturbed simulation an export may be."""

_TIES, _ROUNDINGS = 0.1, 0.5
"""Disturbances in steps: for the simulation's own target, and for one that rounds elsewhere."""

_TRIAL_LENGTHS = (64, 16, 256)
"""For unknown sizes of a model that has seen no data."""


def verify(simulation: Simulation, exported: LoadedModel, target: str) -> float:
    """The export's SQNR against the simulation, on the output where it is lowest."""
    inputs, expected = _inputs_and_answers(simulation, exported.interface.inputs)
    actual = exported.run(inputs)
    specs, agreements, disturbed = exported.interface.outputs, [math.inf], None
    for index, spec in enumerate(specs):
        want, got = expected[index], actual[index]
        if want.shape != got.shape:
            raise _mismatch(spec, f"has shape {got.shape} where the simulation has {want.shape}")
        if want.dtype.kind != "f":  # One tie can flip an argmax, so only its shape is held.
            continue
        agreements.append(_agreement(want, got))
        if math.isnan(agreements[-1]):
            raise _mismatch(spec, "holds NaN or infinity where the simulation is finite")
        if agreements[-1] < ENOUGH:
            disturbed = disturbed or _disturbed(simulation, inputs, target)
            own = _agreement(want, disturbed[index])
            floor = ENOUGH if math.isnan(own) else min(own - MARGIN, ENOUGH)
            if agreements[-1] < floor:
                raise _mismatch(
                    spec, f"agrees to {agreements[-1]:.1f} dB, not the {floor:.1f} dB expected"
                )
    return min(agreements)


def _agreement(want: np.ndarray, got: np.ndarray) -> float:
    """In dB; NaN if `got` is not finite wherever `want` is."""
    want, got = where_finite(want, got)
    return sqnr(want, got) if np.isfinite(got).all() else math.nan


def _mismatch(spec: TensorSpec, fault: str) -> KQuantError:
    return KQuantError(
        f"The export does not match the simulation, so it was not kept: output {spec.name!r} "
        f"{fault}. Keep unusual layers in float with a Rule, and report this as a bug."
    )


def _inputs_and_answers(
    simulation: Simulation, specs: Sequence[TensorSpec]
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    largest = max(elements(tensor.shape) for tensor in simulation.graph.tensors.values())
    batch = int(np.clip((1 << 20) // largest, 2, 32))
    for length in _TRIAL_LENGTHS:
        generator = np.random.default_rng(0)
        inputs = [
            _made_up(spec, seen, batch, length, simulation.config.default_range, generator)
            for spec, seen in zip(specs, simulation.input_ranges, strict=True)
        ]
        try:
            return inputs, [y.numpy() for y in simulation.predict(list(map(tf.constant, inputs)))]
        except (ValueError, tf.errors.OpError) as error:
            failure = error
    raise KQuantError(
        f"The export cannot be checked, because the model rejects made-up input: "
        f"{first_line(failure)}. "
        "Calibrate it on a few real samples, so that their shapes and ranges are known."
    ) from failure


def _made_up(
    spec: TensorSpec,
    seen: InputRange,
    batch: int,
    length: int,
    default_range: tuple[float, float] | None,
    generator: np.random.Generator,
) -> np.ndarray:
    sizes = (
        seen.seen_shape.numpy().astype(int) if seen.has_seen_data else [length] * len(spec.shape)
    )
    unknown = [size for fixed, size in zip(spec.shape[1:], sizes[1:], strict=True) if not fixed]
    is_float = "float" in spec.dtype
    low, high = (default_range or (-1, 1)) if is_float else (0, 255 if spec.dtype == "uint8" else 1)
    if seen.has_seen_data:
        low, high = np.nan_to_num(seen.range.numpy().ravel(), posinf=1, neginf=-1)
    return made_up(spec.shape, spec.dtype, batch, unknown, (low, high), generator)


def _disturbed(simulation: Simulation, inputs: list[np.ndarray], target: str) -> list[np.ndarray]:
    is_exact = target == simulation.config.target == "onednn"
    reach = _TIES if is_exact else _ROUNDINGS

    def jittered(x: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
        return x + scale * tf.random.stateless_uniform(tf.shape(x), (0, 0), -reach, reach)

    def quantize(quantizer: FakeQuantize, x: tf.Tensor) -> tf.Tensor:
        if not quantizer.spec.rounds and target != "onednn":  # Those runtimes saturate it.
            x = tf.clip_by_value(x, *quantizer.limits())
        return quantizer(jittered(x, quantizer.scale))

    def run_step(layer: StepLayer, values: list[tf.Tensor]) -> list[tf.Tensor]:
        if isinstance(layer, QuantizedGroup) and layer.mode == "dynamic":
            return layer([jittered(values[0], layer.dynamic_scale(values[0]))])
        return layer(values)

    outputs = simulation.predict(
        list(map(tf.constant, inputs)), quantize=quantize, run_step=run_step
    )
    return [y.numpy() for y in outputs]
