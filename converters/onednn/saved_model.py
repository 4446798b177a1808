"""The SavedModel format."""

from pathlib import Path
from typing import Any

import tensorflow as tf

from kquant.converters.ir import table_readers
from kquant.converters.onednn.kernels import require_kernels
from kquant.converters.onednn.names import argument_names, input_specs, result_names
from kquant.converters.onednn.serving import Serving
from kquant.converters.onednn.session import load_signature, new_session, runner
from kquant.graph import Graph
from kquant.interface import INTERFACE_FILE, Interface, Runner, pack


def write(graph: Graph, interface: Interface, path: Path) -> None:
    """Endpoints as Keras's own export has them: `serve`, and the signature `serving_default`."""
    require_kernels()
    specs = input_specs(interface, argument_names(interface))
    # Traced here, once: saving traces the functions below again.
    model = tf.function(Serving(graph), autograph=False).get_concrete_function(specs)

    @tf.function(input_signature=[pack(interface.input_nest, specs)], autograph=False)
    def serve(inputs: Any) -> Any:
        by_position = dict(zip(*map(tf.nest.flatten, (interface.input_nest, inputs)), strict=True))
        flat = [by_position[index] for index in range(len(specs))]
        return pack(interface.output_nest, model(flat))

    @tf.function(input_signature=specs, autograph=False)
    def serving_default(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        return dict(zip(result_names(interface), model(list(inputs)), strict=True))

    module = tf.Module()
    module.serve = serve
    module.captured = [*model.variables, *(node.op.tables for node in table_readers(graph))]
    signatures = dict.fromkeys(("serve", "serving_default"), serving_default)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(module, str(path), signatures, options)
    (path / INTERFACE_FILE).parent.mkdir()
    (path / INTERFACE_FILE).write_text(interface.to_json())


def read(path: Path) -> tuple[Interface, Runner]:
    interface = Interface.from_json((path / INTERFACE_FILE).read_bytes())
    session = new_session()
    signature = load_signature(session, str(path), "serving_default")
    feeds = [signature.inputs[name].name for name in argument_names(interface)]
    fetches = [signature.outputs[name].name for name in result_names(interface)]
    return interface, runner(session, feeds, fetches)
