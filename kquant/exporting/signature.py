"""Keras's `input_signature`: fixes lengths that the model leaves open, and renames inputs."""

from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from kquant.backend import float_ops
from kquant.converters.ir import IntLinear
from kquant.converters.tensorflow import portable
from kquant.core import Graph, Interface, KQuantError, Node, TensorSpec, first_line, ops


def narrowed(interface: Interface, signature: Any) -> Interface:
    """`signature` holds a spec for each input, with or without a list around it as Keras has."""
    given = keras.tree.flatten(signature)
    if len(given) != len(interface.inputs) or not all(hasattr(x, "shape") for x in given):
        raise KQuantError(
            f"`input_signature` needs a tf.TensorSpec or keras.InputSpec for each of the inputs "
            f"{[spec.name for spec in interface.inputs]}; received {signature!r}."
        )
    return replace(interface, inputs=tuple(map(_narrowed, interface.inputs, given)))


def _narrowed(own: TensorSpec, given: Any) -> TensorSpec:
    shape = tf.TensorShape(given.shape)
    dtype = keras.backend.standardize_dtype(given.dtype or own.dtype)
    if dtype != own.dtype or not shape.is_compatible_with(own.shape):
        raise KQuantError(
            f"Input {own.name!r} is {own.dtype} of shape {own.shape}, and `input_signature` says "
            f"{dtype} of shape {shape}. It can only fix lengths that the model leaves open."
        )
    name = None if isinstance(given, keras.KerasTensor) else given.name
    return TensorSpec(name or own.name, tuple(shape.merge_with(own.shape)), dtype)


def with_input_shapes(graph: Graph, interface: Interface) -> tuple[Graph, Interface]:
    """Both, with every length that follows from those of the interface's inputs."""
    tensors = dict(graph.tensors)

    def note(tensor: str, value: tf.Tensor) -> tf.Tensor:
        value.set_shape(tensors[tensor].shape)
        shape, usual = tuple(value.shape), tensors[tensor].usual_shape
        is_open = usual and None in shape[1:] and value.shape.is_compatible_with(usual)
        usual = tuple(value.shape.merge_with(usual)) if is_open else None
        tensors[tensor] = replace(tensors[tensor], shape=shape, usual_shape=usual)
        return value

    def run_node(node: Node, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        weights = None
        if isinstance(node.op, ops.Pool):  # The int8 form is only two-dimensional.
            (y,) = float_ops.evaluate(node.op, [tf.cast(inputs[0], tf.float32)])
            return [note(node.output, tf.cast(y, inputs[0].dtype))]
        if isinstance(node.op, IntLinear):
            is_table = node.op.linear.kind == "embedding"
            weights = tf.constant(node.op.weights.T if is_table else node.op.weights)
        return list(map(note, node.outputs, portable.emit(graph, node, inputs, weights)))

    run = tf.function(
        lambda x: graph.run(list(map(note, graph.inputs, x)), run_node), autograph=False
    )
    try:
        run.get_concrete_function([tf.TensorSpec(x.shape, x.dtype) for x in interface.inputs])
    except ValueError as error:
        raise KQuantError(
            f"The model cannot take the sizes in `input_signature`: {first_line(error)}."
        ) from error
    outputs = zip(interface.outputs, graph.outputs, strict=True)
    specs = tuple(replace(spec, shape=tensors[y].shape) for spec, y in outputs)
    return replace(graph, tensors=tensors), replace(interface, outputs=specs)
