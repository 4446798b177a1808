"""Keeps the zeros of a pruned kernel, and the shared values of a clustered one.

tfmot's `strip_*` functions leave no mark on a model, so both are read from the weights.
"""

import base64
import zlib
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kquant.core import Config

LEAST_SPARSITY = 0.05
"""Training leaves no weight exactly zero, so this many were pruned."""

MOST_CLUSTERS = 256

_KERNELS = {
    "kernel_constraint": "kernel",
    "depthwise_constraint": "depthwise_kernel",
    "pointwise_constraint": "pointwise_kernel",
    "embeddings_constraint": "embeddings",
}
"""A layer's options, and the weights that they constrain."""


@keras.saving.register_keras_serializable("kquant")
class KeepStructure(keras.constraints.Constraint):
    """After each optimizer step, puts zeros back and gives each cluster its mean.

    Args:
        labels: For each weight, 0 if it is zero, and else the number of its cluster.
        clustered: If false, the weights that are not zero move freely.
        first: The constraint that the kernel already had.
    """

    def __init__(self, labels: np.ndarray, clustered: bool, first: Any = None) -> None:
        self.labels, self.clustered = labels.astype("<u2").ravel(), clustered
        self.first = keras.constraints.get(first)

    def __call__(self, w: Any) -> tf.Tensor:
        flat = tf.reshape(self.first(w) if self.first else w, [-1])
        if self.clustered:
            labels = self.labels.astype(np.int32)
            flat = tf.gather(tf.math.unsorted_segment_mean(flat, labels, labels.max() + 1), labels)
        return tf.reshape(tf.where(self.labels > 0, flat, tf.zeros_like(flat)), w.shape)

    def get_config(self) -> dict[str, Any]:
        return {
            "labels": base64.b64encode(zlib.compress(self.labels.tobytes())).decode(),
            "clustered": self.clustered,
            "first": self.first and keras.constraints.serialize(self.first),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "KeepStructure":
        labels = np.frombuffer(zlib.decompress(base64.b64decode(config["labels"])), "<u2")
        return cls(labels, config["clustered"], config["first"])


def constrain(layer: keras.Layer) -> None:
    """Pin whatever zeros and clusters a built layer's kernels have."""
    weights = {variable.name: variable for variable in layer.weights}
    for option, name in _KERNELS.items():
        # A depthwise layer calls its only kernel "kernel".
        kernel = weights.get(name, weights.get("kernel"))
        if option in vars(layer) and kernel is not None and (constraint := _constraint_for(kernel)):
            setattr(layer, option, constraint)  # For the layer's config.
            kernel.constraint = constraint


def _constraint_for(kernel: keras.Variable) -> KeepStructure | None:
    weights = kernel.numpy().ravel()
    values, kept = np.unique(weights), weights != 0
    if len(values) == 1:  # Only initialized.
        return None
    if len(values) <= min(MOST_CLUSTERS, kept.sum() // 2):
        return KeepStructure((np.searchsorted(values, weights) + 1) * kept, True, kernel.constraint)
    if kept.mean() <= 1 - LEAST_SPARSITY:
        return KeepStructure(kept, False, kernel.constraint)
    return None


def preserving(model: keras.Model, config: Config) -> Config:
    """`config` without the methods that would undo the model's zeros or clusters."""
    kept = [v.constraint for v in model.weights if isinstance(v.constraint, KeepStructure)]
    if kept:  # It moves single weights off their nearest qvalues.
        config = replace(config, compensated_rounding=False)
    if any(constraint.clustered for constraint in kept):  # They multiply each row differently.
        config = replace(config, channel_scales=False)
    return config
