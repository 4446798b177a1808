"""Names and signatures as TensorFlow accepts them."""

import keyword
import re
from collections.abc import Sequence

import tensorflow as tf

from kquant.interface import Interface


def op_name(text: str) -> str:
    """The nearest name that TensorFlow allows."""
    name = re.sub(r"[^A-Za-z0-9_.]", "_", text)
    return name if name[:1].isalnum() else f"x{name}"


def input_specs(interface: Interface, names: Sequence[str]) -> list[tf.TensorSpec]:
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


def argument_names(interface: Interface) -> list[str]:
    """A signature's inputs. They become Python parameters, with underscores for dots."""
    names: dict[str, str] = {}
    for name in port_names(interface)[: len(interface.inputs)]:
        while name in (*keyword.kwlist, "self") or name.replace(".", "_") in names:
            name += "_"
        names[name.replace(".", "_")] = name
    return list(names.values())


def result_names(interface: Interface) -> list[str]:
    """A signature's outputs, named as Keras's own export names them."""
    if isinstance(interface.output_nest, dict):
        return [port.name for port in interface.outputs]
    return [f"output_{index}" for index in range(len(interface.outputs))]
