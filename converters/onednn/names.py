"""Names and signatures as TensorFlow accepts them."""

import re

import tensorflow as tf

from kquant.interface import Interface


def op_name(text: str) -> str:
    """The nearest name that TensorFlow allows."""
    name = re.sub(r"[^A-Za-z0-9_.]", "_", text)
    return name if name[:1].isalnum() else f"x{name}"


def input_specs(interface: Interface) -> list[tf.TensorSpec]:
    names = port_names(interface)[: len(interface.inputs)]
    ports = zip(interface.inputs, names, strict=True)
    return [tf.TensorSpec(port.shape, port.dtype, name) for port, name in ports]


def port_names(interface: Interface) -> list[str]:
    """Valid and distinct names for the inputs, then the outputs."""
    names: list[str] = []
    for port in (*interface.inputs, *interface.outputs):
        name = op_name(port.name)
        while name.lower() in map(str.lower, names):
            name += "_"
        names.append(name)
    return names
