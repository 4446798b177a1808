"""The SavedModel format."""

import re
from pathlib import Path
from typing import Any

import tensorflow as tf

from kquant.converters.ir import resource_users
from kquant.converters.onednn.kernels import require_kernels
from kquant.converters.onednn.names import argument_names, input_specs, result_names
from kquant.converters.onednn.serving import Serving
from kquant.converters.onednn.session import load_signature, new_session, runner
from kquant.errors import KQuantError
from kquant.graph import Graph
from kquant.interface import INTERFACE_FILE, Interface, Runner, pack


def write(graph: Graph, interface: Interface, path: Path) -> None:
    """Endpoints as Keras's own export has them: `serve`, and the signature `serving_default`."""
    require_kernels()
    specs = input_specs(interface, argument_names(interface))
    input_nest, output_nest = map(_with_text_keys, (interface.input_nest, interface.output_nest))
    # Traced here, once: saving traces the functions below again.
    model = tf.function(Serving(graph), autograph=False).get_concrete_function(specs)

    @tf.function(input_signature=[pack(input_nest, specs)], autograph=False)
    def serve(inputs: Any) -> Any:
        by_position = dict(zip(*map(tf.nest.flatten, (input_nest, inputs)), strict=True))
        flat = [by_position[index] for index in range(len(specs))]
        return pack(output_nest, model(flat))

    @tf.function(input_signature=specs, autograph=False)
    def serving_default(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        return dict(zip(result_names(interface), model(list(inputs)), strict=True))

    module = tf.Module()
    module.serve = serve
    module.captured = [*model.variables, *(node.op.resources for node in resource_users(graph))]
    signatures = dict.fromkeys(("serve", "serving_default"), serving_default)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(module, str(path), signatures, options)
    (path / INTERFACE_FILE).parent.mkdir()
    (path / INTERFACE_FILE).write_text(interface.to_json())


def _with_text_keys(nest: Any) -> Any:
    """A SavedModel's dicts can have no others."""
    if isinstance(nest, dict):
        return {str(key): _with_text_keys(item) for key, item in nest.items()}
    if isinstance(nest, list | tuple):
        items = list(map(_with_text_keys, nest))
        return tuple(items) if isinstance(nest, tuple) else items
    return nest


def read(path: Path) -> tuple[Interface, Runner]:
    interface = Interface.from_json((path / INTERFACE_FILE).read_bytes())
    if re.search(r"\[[^/]+\]", str(path)):
        raise KQuantError(
            "TensorFlow takes square brackets in a SavedModel's path for a pattern, so it cannot "
            f"open {str(path)!r}. Use a path without them."
        )
    session = new_session()
    signature = load_signature(session, str(path), "serving_default")
    feeds = [signature.inputs[name].name for name in argument_names(interface)]
    fetches = [signature.outputs[name].name for name in result_names(interface)]
    return interface, runner(session, feeds, fetches)
