"""Adds ops that are in TensorFlow's registry, but not in its Python API."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

AttrValue = tf.compat.v1.AttrValue


def create(
    op: str, inputs: Sequence[tf.Tensor], attributes: dict[str, Any], name: str | None = None
) -> tf.Tensor:
    """The op's first output."""
    encoded = {key: _attribute(value) for key, value in attributes.items()}
    graph = tf.compat.v1.get_default_graph()
    return graph.create_op(op, list(inputs), attrs=encoded, name=name).outputs[0]


def _attribute(value: Any) -> Any:
    match value:
        case tf.DType():
            return AttrValue(type=value.as_datatype_enum)
        case str() | bytes():
            return AttrValue(s=tf.compat.as_bytes(value))
        case [tf.DType(), *_]:
            return AttrValue(list={"type": [item.as_datatype_enum for item in value]})
        case [str(), *_]:
            return AttrValue(list={"s": [item.encode() for item in value]})
    return AttrValue(list={"i": value})
