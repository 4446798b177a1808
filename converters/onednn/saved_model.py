"""The SavedModel format."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from kquant.converters.ir import table_readers
from kquant.converters.onednn.kernels import require_kernels
from kquant.converters.onednn.names import input_specs
from kquant.converters.onednn.serving import Serving
from kquant.graph import Graph
from kquant.interface import INTERFACE_FILE, Interface, Runner, pack


def write(graph: Graph, interface: Interface, path: Path) -> None:
    """Endpoints as Keras's own export has them: `serve`, and the signature `serving_default`."""
    require_kernels()
    specs = input_specs(interface)
    # Traced here, once: saving traces the functions below again.
    model = tf.function(Serving(graph), autograph=False).get_concrete_function(specs)

    @tf.function(input_signature=[pack(interface.input_nest, specs)], autograph=False)
    def serve(inputs: Any) -> Any:
        by_position = dict(zip(*map(tf.nest.flatten, (interface.input_nest, inputs)), strict=True))
        flat = [by_position[index] for index in range(len(specs))]
        return pack(interface.output_nest, model(flat))

    @tf.function(input_signature=specs, autograph=False)
    def serving_default(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = _flat_outputs(interface, serve(pack(interface.input_nest, inputs)))
        if isinstance(interface.output_nest, dict):
            return {port.name: y for port, y in zip(interface.outputs, outputs, strict=True)}
        return {f"output_{index}": y for index, y in enumerate(outputs)}

    module = tf.Module()
    module.serve = serve
    module.captured = [*model.variables, *(node.op.tables for node in table_readers(graph))]
    signatures = dict.fromkeys(("serve", "serving_default"), serving_default)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(module, str(path), signatures, options)
    (path / INTERFACE_FILE).parent.mkdir()
    (path / INTERFACE_FILE).write_text(interface.to_json())


def _flat_outputs(interface: Interface, outputs: Any) -> list[tf.Tensor]:
    by_position = dict(zip(*map(tf.nest.flatten, (interface.output_nest, outputs)), strict=True))
    return [by_position[index] for index in range(len(interface.outputs))]


def read(path: Path) -> tuple[Interface, Runner]:
    interface = Interface.from_json((path / INTERFACE_FILE).read_bytes())
    require_kernels()
    module = tf.saved_model.load(str(path))

    # `serve` checks and converts its arguments in Python, which costs more than a small model.
    function = module.serve.concrete_functions[0]
    order = [tf.nest.flatten(nest) for nest in (interface.input_nest, interface.output_nest)]
    places = np.argsort([index for index in order[1] if index is not None])

    def run(inputs: Sequence[np.ndarray], keep_alive: Any = module) -> list[np.ndarray]:
        arguments = [tf.constant(inputs[index]) for index in order[0]]
        outputs = function.inference_fn.call_flat(*arguments, *function.captured_inputs)
        return [outputs[place].numpy() for place in places]

    return interface, run
