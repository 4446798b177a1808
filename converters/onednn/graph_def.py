"""The frozen `.pb` format."""

from pathlib import Path

import tensorflow as tf

from kquant.compiling import traced
from kquant.converters.onednn.kernels import require_kernels
from kquant.converters.onednn.names import input_specs, port_names
from kquant.converters.onednn.serving import Serving
from kquant.converters.onednn.session import new_session, runner
from kquant.graph import Graph
from kquant.interface import Interface, Runner

_INTERFACE_NODE = "kquant_interface"


def write(graph: Graph, interface: Interface, path: Path) -> None:
    """Placeholders and output nodes are named after the model's inputs and outputs."""
    require_kernels()
    serving, names = Serving(graph), port_names(interface)
    with tf.Graph().as_default() as frozen:
        specs = input_specs(interface, names[: len(interface.inputs)])
        inputs = [tf.compat.v1.placeholder(spec.dtype, spec.shape, spec.name) for spec in specs]
        model = traced(lambda *inputs: serving(inputs))
        with tf.name_scope("kquant_model"):
            outputs = model(*inputs)
        for value, name in zip(outputs, names[len(inputs) :], strict=True):
            tf.identity(value, name)
        tf.constant(interface.to_json(), name=_INTERFACE_NODE)
    path.write_bytes(frozen.as_graph_def().SerializeToString())


def read(path: Path) -> tuple[Interface, Runner]:
    definition = tf.compat.v1.GraphDef.FromString(path.read_bytes())
    (stored,) = (node for node in definition.node if node.name == _INTERFACE_NODE)
    interface = Interface.from_json(stored.attr["value"].tensor.string_val[0])
    session = new_session()
    with session.graph.as_default():
        tf.import_graph_def(definition, name="")
    tensors, count = [f"{name}:0" for name in port_names(interface)], len(interface.inputs)
    return interface, runner(session, tensors[:count], tensors[count:])
