"""Sees through tfmot's wrappers, without changing them. Every use of its internals is here."""

from dataclasses import dataclass
from typing import Any

import numpy as np

Range = tuple[float, float]

TFMOT = "tensorflow_model_optimization"


def is_a(value: Any, package: str, name: str) -> bool:
    """`isinstance`, for a package that may not be imported."""
    return any(
        kind.__name__ == name and kind.__module__.partition(".")[0] == package
        for kind in type(value).__mro__
    )


def is_quantize_aware(model: Any) -> bool:
    """Whether `model` came from tfmot's `quantize_model` or `quantize_apply`."""
    return is_a(model, "tf_keras", "Model") and any(
        is_a(layer, TFMOT, "QuantizeWrapper") or is_quantize_aware(layer) for layer in model.layers
    )


def only_quantizes(layer: Any) -> bool:
    return is_a(layer, TFMOT, "QuantizeLayer")


def unwrapped(layer: Any) -> Any:
    names = ("QuantizeWrapper", "QuantizeAnnotate", "PruneLowMagnitude", "ClusterWeights")
    return unwrapped(layer.layer) if any(is_a(layer, TFMOT, name) for name in names) else layer


def name_of(layer: Any) -> str:
    """The unwrapped layer's name in Keras 3, which allows no slash."""
    return str(unwrapped(layer).name).replace("/", "_")


def plain_activation(activation: Any) -> Any:
    """None where tfmot has moved the activation to a later layer."""
    if is_a(activation, TFMOT, "QuantizeAwareActivation"):
        activation = activation.activation
    return None if is_a(activation, TFMOT, "NoOpActivation") else activation


def weight_values(layer: Any) -> list[np.ndarray]:
    """The unwrapped layer's weights, with masks and clusters applied, in their usual order."""
    # The wrappers that swap a kernel for a tensor take it out of the inner layer's list.
    taken: list[tuple[Any, Any]] = []
    masks = {}
    if is_a(layer, TFMOT, "QuantizeWrapper"):
        taken = [(weight, weight) for weight, _, _ in layer._weight_vars]
    elif is_a(layer, TFMOT, "ClusterWeights"):
        for name, weight in layer.original_clusterable_weights.items():
            centroids = layer.cluster_centroids[name].numpy()
            value = centroids[layer.pulling_indices[name].numpy()]
            taken.append((weight, value * np.asarray(layer.sparsity_masks.get(name, 1))))
    elif is_a(layer, TFMOT, "PruneLowMagnitude"):
        masks = {id(weight): mask.numpy() for weight, mask, _ in layer.pruning_vars}
    rest = [w for w in unwrapped(layer).weights if not any(w is weight for weight, _ in taken)]
    return [np.asarray(value) for _, value in taken] + [
        w.numpy() * masks[id(w)] if id(w) in masks else w.numpy() for w in rest
    ]


@dataclass(frozen=True)
class Learned:
    """What tfmot knows about one layer, or about an input.

    Attributes:
        before, after: The ranges on either side of the layer's activation.
        weight_bits: None if its weights are not quantized.
    """

    before: Range | None = None
    after: Range | None = None
    weight_bits: int | None = None


def learned(model: Any) -> dict[str, Learned]:
    """For each layer that tfmot quantizes, by its unwrapped name, or "model/name" if nested."""
    found = {}
    for layer in model.layers:
        if is_a(layer, TFMOT, "QuantizeWrapper"):
            before, after = None, getattr(layer, "_output_quantizer_vars", None)
            for activation in layer._quantize_activations:
                before = getattr(activation, "_pre_activation_vars", None)
                after = after or getattr(activation, "_post_activation_vars", None)
            bits = [getattr(quantizer, "num_bits", 8) for _, quantizer, _ in layer._weight_vars]
            found[name_of(layer)] = Learned(_range(before), _range(after), max(bits, default=None))
        elif is_a(inner := unwrapped(layer), "tf_keras", "Model"):
            nested = learned(inner)
            nested[""] = nested.get(name_of(inner.inputs[0].node.layer), Learned())  # Its input.
            found |= {f"{name_of(inner)}/{name}": each for name, each in nested.items()}
        elif only_quantizes(layer) and layer.quantizer is not None:
            source = name_of(layer.inbound_nodes[-1].inbound_layers)
            found.setdefault(source, Learned(after=_range(layer.quantizer_vars)))
    return found


def _range(variables: Any) -> Range | None:
    """None for a custom quantizer that keeps something else."""
    if not variables or not {"min_var", "max_var"} <= set(variables):
        return None
    return float(np.min(variables["min_var"])), float(np.max(variables["max_var"]))
