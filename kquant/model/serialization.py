"""The stored form of a quantize-aware model. docs/architecture.md describes the format.

Every name in a file is spelled out here, so that renaming a class or a field changes no file.
"""

import json
from typing import Any

import keras
import numpy as np

from kquant.core import Config, KQuantError, Plan, QuantizerSpec, Step, ops
from kquant.core.interface import check_format_version
from kquant.layers.simulation import Simulation
from kquant.model.blueprint import Blueprint
from kquant.tracing import Decisions, Replay, trace
from kquant.tracing.activations import NamedActivation

FORMAT_VERSION = 2

# In the order of the dataclasses' fields. A new field goes last, and its default must be how
# kquant behaved without it.
_STEP = ("nodes", "mode", "reason", "weight_bits", "per_channel", "pre_add", "residual")
_QUANTIZER = ("tensor", "role", "bounds", "zero_point", "uniform", "follows", "pixels", "skipped")

_DESCRIPTION = "description"
"""The entry among the variables that makes a file of weights alone say how it was planned."""


def model_config(blueprint: Blueprint, inputs: Any) -> dict[str, Any]:
    specs = keras.tree.map_structure(
        lambda x: json.dumps({"name": x.name, "batch_shape": x.shape, "dtype": x.dtype}), inputs
    )
    return {
        "source": keras.saving.serialize_keras_object(blueprint.trace.model),
        "inputs": keras.saving.serialize_keras_object(specs),
        **json.loads(_description(blueprint)),
    }


def _description(blueprint: Blueprint) -> str:
    def entries(names: tuple[str, ...], items: tuple[Any, ...]) -> list[dict[str, Any]]:
        return [dict(zip(names, vars(item).values(), strict=True)) for item in items]

    activations = blueprint.decisions.activations.items()
    return json.dumps(
        {
            "format_version": FORMAT_VERSION,
            "config": blueprint.config.to_dict(),
            "fallbacks": list(blueprint.decisions.fallbacks.items()),
            "activations": [(y, x, op.name, op.slope) for y, (x, op) in activations],
            "steps": entries(_STEP, blueprint.plan.steps),
            "quantizers": entries(_QUANTIZER, blueprint.plan.quantizers),
        }
    )


def float_model(config: dict[str, Any], custom_objects: Any) -> tuple[keras.Model, Any]:
    """The float model of a file of any version, and new inputs for it."""
    require_keys(config, "format_version", "source", "inputs", "config")
    check_format_version(config["format_version"], FORMAT_VERSION, "The model")
    source = keras.saving.deserialize_keras_object(config["source"], custom_objects)
    specs = keras.saving.deserialize_keras_object(config["inputs"])
    return source, keras.tree.map_structure(lambda spec: keras.Input(**json.loads(spec)), specs)


def blueprint(stored: dict[str, Any], source: keras.Model, inputs: Any) -> Blueprint:
    """The stored model's blueprint, whatever today's tracer and planner would make of it."""
    require_keys(stored, "fallbacks", "activations", "steps", "quantizers")
    activations = {
        y: NamedActivation(x, ops.Activation(*op)) for y, x, *op in stored["activations"]
    }
    traced, decisions = trace(
        source, inputs, Replay(Decisions(dict(stored["fallbacks"]), activations))
    )
    plan = _plan(stored)
    if {name for step in plan.steps for name in step.nodes} != {
        n.output for n in traced.graph.nodes
    }:
        raise changed_layers()
    return Blueprint(traced, decisions, plan, Config.from_dict(stored["config"]))


def _plan(stored: dict[str, Any]) -> Plan:
    def values(names: tuple[str, ...], entry: dict[str, Any]) -> list[Any]:
        return [tuples(entry[name]) for name in names if name in entry]

    return Plan(
        tuple(Step(*values(_STEP, entry)) for entry in stored["steps"]),
        tuple(QuantizerSpec(*values(_QUANTIZER, entry)) for entry in stored["quantizers"]),
    )


def save_variables(blueprint: Blueprint, simulation: Simulation, store: Any) -> None:
    store[_DESCRIPTION] = np.frombuffer(_description(blueprint).encode(), np.uint8)
    for key, variable in simulation.variables.items():
        store[key] = variable.numpy()


def holds_variables(store: Any) -> bool:
    return _DESCRIPTION in store


def checkpoint_blueprint(store: Any, own: Blueprint, inputs: Any) -> Blueprint:
    """The blueprint that a model must have to take these variables."""
    text = store[_DESCRIPTION].tobytes().decode()
    stored = json.loads(text)
    check_format_version(stored["format_version"], FORMAT_VERSION, "The checkpoint")
    if text == _description(own):
        return own
    if Config.from_dict(stored["config"]).precedes(own.config):
        return blueprint(stored, own.trace.model, inputs)
    plan = _plan(stored)
    layouts = [([step.nodes for step in p.steps], p.quantizers) for p in (plan, own.plan)]
    if layouts[0] != layouts[1]:
        raise KQuantError(
            "The weights are those of a model that was quantized with another Config. "
            "Wrap the model with that one, or load a `.keras` file."
        )
    return own


def load_variables(simulation: Simulation, store: Any) -> None:
    for key, variable in simulation.variables.items():
        variable.assign(store[key] if key in store else np.zeros(variable.shape, variable.dtype))


def require_keys(stored: dict[str, Any], *keys: str) -> None:
    if missing := set(keys) - stored.keys():
        raise KQuantError(
            f"The stored model is damaged: it has no {min(missing)!r}. Load another copy."
        )


def changed_layers() -> KQuantError:
    return KQuantError(
        "The model's layers no longer compute what they did when it was saved. "
        "Load it with the same code for its custom layers."
    )


def tuples(value: Any) -> Any:
    """JSON's lists, at any depth, as the tuples that they were."""
    return tuple(map(tuples, value)) if isinstance(value, list | tuple) else value
