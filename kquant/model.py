"""The quantize-aware model."""

import inspect
import json
import os
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf
from wrapt import CallableObjectProxy

from kquant.config import Config
from kquant.distillation import Teacher
from kquant.errors import KQuantError
from kquant.interface import FORMAT_VERSION, Interface, Port, check_format_version, pack
from kquant.keras_internals import Functional, inner_layers, output_names, own_metrics, unlocked
from kquant.layers.simulation import Simulation
from kquant.monitoring import with_range_logging
from kquant.plan import Plan
from kquant.planner import plan as make_plan
from kquant.tracing import Trace, trace

if TYPE_CHECKING:
    from kquant.reports import ExportReport

_STORED_KEYS = {"format_version", "source", "inputs", "config", "plan", "whole_blocks", "ops"}
_TRAINING_METHODS = ("train_step", "test_step", "predict_step", "compute_loss", "compute_metrics")


@keras.saving.register_keras_serializable("kquant")
class QuantizedModel(Functional):
    """A Keras model that simulates int8. `kquant.quantize_model` makes one.

    Attributes:
        source: This model's own copy of the float model, whose variables it trains.
        simulation: The plan, and the layers that carry it out.
        interface: The names, types and nesting of the inputs and outputs.
        calibration_sqnr: The outputs' SQNR against float at the last calibration, else NaN.
    """

    def __init__(
        self, source: keras.Model, inputs: Any, traced: Trace, plan: Plan, config: Config
    ) -> None:
        flat_inputs = keras.tree.flatten(inputs)
        names = [tensor.name for tensor in flat_inputs]
        simulation = Simulation(traced.graph, traced.calls, plan, config, names)
        values = simulation.run(flat_inputs, keep=simulation.graph.tensors)
        outputs = pack(traced.output_nest, [values[tensor] for tensor in traced.graph.outputs])
        super().__init__(inputs, outputs, name=source.name)
        self.dtype_policy = source.dtype_policy  # So that `compile` adds loss scaling.
        self.simulation = simulation
        self.interface = _interface(source, inputs, traced)
        self.output_names = [port.name for port in self.interface.outputs]
        self._context = _Context(traced, values)
        with unlocked(self):
            self.source = source
            self.record = simulation.record
        if any(getattr(type(source), m) is not getattr(keras.Model, m) for m in _TRAINING_METHODS):
            self.__class__ = _with_training_of(source.__class__)

    @staticmethod
    def wrap(source: keras.Model, inputs: Any, config: Config) -> "QuantizedModel":
        """Trace and plan `source`, which the result then owns."""
        traced = trace(source, inputs)
        plan = make_plan(traced.graph, traced.origins, config)
        return QuantizedModel(source, inputs, traced, plan, config)

    @property
    def calibration_sqnr(self) -> float:
        return float(self.record.sqnr.numpy())

    def freeze_batch_norm(self, frozen: bool = True) -> None:
        """Use the moving statistics in training too, and stop them moving. Takes effect at once,
        even in a compiled step, and is saved with the model."""
        for _, layer in self.simulation.steps:
            if layer.norm_frozen is not None:
                layer.norm_frozen.assign(float(frozen))

    def freeze_ranges(self, frozen: bool = True) -> None:
        """Stop the activation ranges moving, as `freeze_batch_norm` does the statistics."""
        for quantizer in self.simulation.quantizers.values():
            quantizer.frozen.assign(float(frozen))

    def get_layer(self, name: str | None = None, index: int | None = None) -> Any:
        """An original layer, at any depth, whose `output` is the quantized one; or one of ours."""
        direct = getattr(self.source, "layers", [])
        for layer in (*direct, *inner_layers(self.source)) if index is None else ():
            if layer.name == name and not isinstance(layer, keras.layers.InputLayer):
                tensors = self._context.traced.results.get(id(layer), ())
                return _LayerInGraph(layer, [self._context.values.get(t) for t in tensors])
        return super().get_layer(name, index)

    def compile(self, *args: Any, teacher: keras.Model | None = None, **kwargs: Any) -> None:
        """As for any Keras model. With a `teacher`, training also imitates that model's
        outputs, and so needs neither labels nor a `loss`. The teacher is not saved."""
        self._context.teacher = None if teacher is None else Teacher(teacher)
        super().compile(*args, **kwargs)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        """Keras leaves a loaded model uncompiled if its class overrides `compile`, as ours does."""
        if type(self.source).compile is not keras.Model.compile:
            super().compile_from_config(config)
            return
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.optimizer is not None:
            self.optimizer.build(self.trainable_variables)

    def fit(self, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """As for any Keras model. A TensorBoard callback also gets ranges and clipping rates."""
        call = inspect.signature(super().fit).bind(*args, **kwargs)
        for arguments in (call.arguments, call.arguments.get("kwargs", {})):
            if "callbacks" in arguments:
                arguments["callbacks"] = with_range_logging(arguments["callbacks"])
        return super().fit(*call.args, **call.kwargs)

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> tf.Tensor:
        teacher, own = self._context.teacher, super().compute_loss
        if teacher is not None and self.loss is None:
            return teacher.loss(x, y_pred) + sum(map(keras.ops.sum, self.losses))
        extra = {"training": training} if "training" in inspect.signature(own).parameters else {}
        loss = own(x, y, y_pred, sample_weight, **extra)
        return loss if teacher is None else loss + teacher.loss(x, y_pred)

    def export(
        self, filepath: str | os.PathLike[str], format: str | None = None, **options: Any
    ) -> "ExportReport":
        """Write the int8 model. See `kquant.export`."""
        from kquant.exporting import export

        return export(self, filepath, format, **options)

    def get_config(self) -> dict[str, Any]:
        inputs = keras.tree.map_structure(
            lambda x: json.dumps({"name": x.name, "batch_shape": x.shape, "dtype": x.dtype}),
            self.input_nest,
        )
        decisions = {
            "config": self.simulation.config.to_dict(),
            "plan": self.simulation.plan.to_dict(),
            "whole_blocks": list(self._context.traced.whole_blocks.items()),
            "ops": _op_names(self._context.traced),
        }
        return {
            "format_version": FORMAT_VERSION,
            "source": keras.saving.serialize_keras_object(self.source),
            "inputs": keras.saving.serialize_keras_object(inputs),
            **json.loads(json.dumps(decisions)),
        }

    @property
    def input_nest(self) -> Any:
        return pack(self.interface.input_nest, self.inputs)

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "QuantizedModel":
        require_backend()
        check_format_version(config.get("format_version", FORMAT_VERSION), "The model")
        if missing := _STORED_KEYS - config.keys():
            raise KQuantError(
                f"The stored model is damaged: it has no {min(missing)!r}. Load another copy."
            )
        source = keras.saving.deserialize_keras_object(config["source"], custom_objects)
        specs = keras.saving.deserialize_keras_object(config["inputs"])
        inputs = keras.tree.map_structure(lambda spec: keras.Input(**json.loads(spec)), specs)
        traced = trace(source, inputs, dict(config["whole_blocks"]))
        if _op_names(traced) != config["ops"]:
            raise KQuantError(
                "The model's layers no longer compute what they did when it was saved. "
                "Load it with the same code for its custom layers."
            )
        settings = Config.from_dict(config["config"])
        return QuantizedModel(source, inputs, traced, Plan.from_dict(config["plan"]), settings)


class _Context:
    """What the model needs that Keras must neither track nor save."""

    def __init__(self, traced: Trace, values: dict[str, keras.KerasTensor]) -> None:
        self.traced, self.values = traced, values
        self.teacher: Teacher | None = None
        self.calls = 0


class _LayerInGraph(CallableObjectProxy):
    """An original layer in all but its `output`."""

    def __init__(self, layer: keras.Layer, outputs: list[keras.KerasTensor | None]) -> None:
        super().__init__(layer)
        self._self_outputs = outputs

    @property
    def output(self) -> Any:
        outputs = self._self_outputs
        if not outputs or any(tensor is None for tensor in outputs):
            raise KQuantError(
                f"Layer {self.name!r} is fused into a group and has no output of its own. "
                "Ask for the group's last layer; `kquant.summary` lists the groups."
            )
        return outputs[0] if len(outputs) == 1 else outputs


def require_backend() -> None:
    if keras.backend.backend() != "tensorflow":
        raise KQuantError(
            f"kquant needs Keras's TensorFlow back end; this is {keras.backend.backend()!r}. "
            "Save the model, set KERAS_BACKEND=tensorflow, and load it again."
        )


def require_quantized(model: Any, action: str) -> QuantizedModel:
    if not isinstance(model, QuantizedModel):
        raise KQuantError(
            f"{action} takes a quantize-aware model; received {type(model).__name__}. "
            "Call `kquant.quantize_model(model)` first."
        )
    return model


def _op_names(traced: Trace) -> list[str]:
    return [type(node.op).__name__ for node in traced.graph.nodes]


def _interface(source: keras.Model, inputs: Any, traced: Trace) -> Interface:
    graph = traced.graph

    def ports(names: Iterable[str], tensors: Iterable[str]) -> tuple[Port, ...]:
        types = (graph.tensors[tensor] for tensor in tensors)
        return tuple(Port(n, t.shape, t.dtype) for n, t in zip(names, types, strict=True))

    names = output_names(source)
    if isinstance(traced.output_nest, dict):
        paths = keras.tree.flatten_with_path(traced.output_nest)
        names = ["_".join(map(str, path)) for path, index in paths if index is not None]
    if len(set(names)) != len(graph.outputs):
        names = [f"output_{index}" for index in range(len(graph.outputs))]
    flat_inputs = keras.tree.flatten(inputs)
    return Interface(
        ports((tensor.name for tensor in flat_inputs), graph.inputs),
        ports(names, graph.outputs),
        keras.tree.pack_sequence_as(inputs, list(range(len(flat_inputs)))),
        traced.output_nest,
    )


@cache
def _with_training_of(original: type[keras.Model]) -> type[QuantizedModel]:
    """A QuantizedModel that also inherits a subclass's own `train_step` or `compute_loss`."""

    class Trained(QuantizedModel, original):
        def __getattr__(self, name: str) -> Any:
            if name.startswith("__") or "source" not in vars(self):
                raise AttributeError(name)
            return getattr(self.source, name)

        @property
        def metrics(self) -> list[keras.Metric]:
            found = [*super().metrics, *own_metrics(self.source)]
            return list({id(metric): metric for metric in found}.values())

        def train_step(self, data: Any) -> Any:
            calls = self._context.calls
            logs = super().train_step(data)
            if self._context.calls == calls:
                raise KQuantError(
                    f"{original.__name__}.train_step never calls `self(...)`, so it would train "
                    "in float. Make it call the model, or quantize the parts that it does call."
                )
            return logs

        def call(self, inputs: Any, training: Any = None, mask: Any = None) -> Any:
            self._context.calls += 1
            return super().call(inputs, training=training, mask=mask)

    Trained.__name__ = QuantizedModel.__name__
    return keras.saving.register_keras_serializable("kquant")(Trained)
