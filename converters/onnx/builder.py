"""Adds nodes and initializers to an ONNX graph."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike

OPSET = 18
"""The newest that tf2onnx writes."""


class Builder:
    """Nodes may come in any order, twice, or unused: passes tidy the graph afterwards.

    Attributes:
        layer: Goes into the names of new nodes, so that a profile reads like the Keras model.
    """

    def __init__(self) -> None:
        self.layer = ""
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="kquant")

    def add(self, op: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        name = f"{self.layer}/{op}_{len(self.graph)}"
        self.graph.append(ir.node(op, inputs, attributes, outputs=[ir.Value(name=name)], name=name))
        return self.graph[-1].outputs[0]

    def constant(self, value: ArrayLike, dtype: DTypeLike = np.float32) -> ir.Value:
        name = f"{self.layer}/constant_{len(self.graph.initializers)}"
        tensor = ir.tensor(np.asarray(value).astype(dtype, order="C"), name=name)
        self.graph.register_initializer(
            ir.val(name, tensor.dtype, np.shape(value), const_value=tensor)
        )
        return self.graph.initializers[name]

    def indices(self, values: ArrayLike) -> ir.Value:
        return self.constant(values, np.int64)

    def cast(self, x: ir.Value, dtype: DTypeLike) -> ir.Value:
        return self.add("Cast", x, to=ir.DataType.from_numpy(np.dtype(dtype)))
