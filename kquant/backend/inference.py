"""Runs the user's own model as an export has to: at inference, and in float32."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kquant.backend.keras_internals import (
    Functional,
    autocast_to,
    inner_layers,
    overriding,
    own_calls,
)
from kquant.core import Interface, pack


def infer(model: keras.Model, interface: Interface, inputs: Sequence[Any]) -> list[np.ndarray]:
    """The model's flat outputs. No state moves, so Keras's random layers repeat their draws."""
    layers = [model, *inner_layers(model)]
    with keras.StatelessScope(), in_float32(layers), always_training(layers):
        outputs = model(pack(interface.input_nest, list(map(tf.constant, inputs))), training=False)
    return [np.asarray(y) for y in keras.tree.flatten(outputs) if y is not None]


@contextmanager
def in_float32(layers: Sequence[keras.Layer]) -> Iterator[None]:
    """Lift the half-precision policies of these layers for a while."""
    halves = [layer for layer in layers if layer.compute_dtype in ("float16", "bfloat16")]
    with ExitStack() as stack:
        for layer in halves:
            stack.enter_context(overriding(layer, _dtype_policy=keras.DTypePolicy("float32")))
        if halves:
            stack.enter_context(autocast_to("float32"))
        yield


def pinned_layers(model: keras.Layer) -> set[keras.Layer]:
    """The layers that a Functional model calls as `layer(x, training=True)`.

    `model(x)` honours that. But Keras overrides it whenever the model itself is given a flag.
    """

    def acts_on_flag(layer: keras.Layer) -> bool:
        # Augmentation layers record True when they were given nothing.
        flag = inspect.signature(layer.call).parameters.get("training")
        return flag is not None and flag.default is not True

    calls = own_calls(model) if isinstance(model, Functional) else []
    pinned = {call.operation for call in calls if call.kwargs.get("training") is True}
    return set(filter(acts_on_flag, pinned))


@contextmanager
def always_training(layers: Sequence[keras.Layer]) -> Iterator[None]:
    """Honour the `pinned_layers` of these, whatever flag they are given."""

    def forced(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return call(*args, **{**kwargs, "training": True})

    with ExitStack() as stack:
        for layer in {layer for model in layers for layer in pinned_layers(model)}:
            stack.enter_context(overriding(layer, call=partial(forced, layer.call)))
        yield
