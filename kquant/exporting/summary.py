"""What was quantized, and why the rest was not."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from kquant.core import ops
from kquant.core.cost import multiply_accumulates
from kquant.core.terminal import table
from kquant.layers.simulation import Simulation
from kquant.planner.cost_model import TOO_SMALL

REVISED = "kept in float by calibration: in int8 it ruined an output"

_PRECISIONS = {"static": "int8", "dynamic": "int8, dynamic", "weights_only": "int8 weights"}
_KINDS = {
    "conv": "Conv",
    "depthwise": "DepthwiseConv",
    "transposed": "ConvTranspose",
    "dense": "MatMul",
    "embedding": "Embedding",
}


@dataclass(frozen=True)
class Row:
    """One traced operation. `group` is the name of the last layer that it is fused with."""

    layer: str
    op: str
    group: str
    precision: str
    reason: str
    multiply_accumulates: int


@dataclass(frozen=True, repr=False)
class Summary:
    """Print it for a table.

    Attributes:
        fusions: How many groups there are of each pattern, such as "Conv+BatchNorm+Relu".
    """

    rows: tuple[Row, ...]
    fusions: dict[str, int]

    @property
    def float_layers(self) -> dict[str, str]:
        """Why each layer that computes in float does."""
        return {
            row.layer: row.reason
            for row in self.rows
            if row.precision == "float" and row.op != "Identity"
        }

    @property
    def int8_share(self) -> float:
        """Of the multiply-accumulates in conv and dense layers."""
        total = sum(row.multiply_accumulates for row in self.rows)
        in_int8 = (row for row in self.rows if row.precision in ("int8", "int8, dynamic"))
        return sum(row.multiply_accumulates for row in in_int8) / total if total else 0.0

    def __repr__(self) -> str:
        rows = ((row.layer, row.op, row.group, row.precision, row.reason) for row in self.rows)
        text = table(("Layer", "Op", "Fused group", "Runs in", "Why"), rows)
        return f"{text}\n{self.int8_share:.1%} of the multiply-accumulates are int8."


def summarize(simulation: Simulation) -> Summary:
    rows, fusions = [], Counter[str]()
    for layer in simulation.steps:
        step, nodes = layer.contents.step, layer.contents.nodes
        precision, reason = _PRECISIONS.get(step.mode, "float"), step.reason
        if simulation.is_bypassed(layer):
            precision, reason = "float", REVISED
        elif step.mode == "static" and not simulation.lookup.is_rounded(nodes[0].input):
            precision, reason = "float", TOO_SMALL
        labels = [_label(call.op, call.layer) for call in layer.contents.calls]
        is_group = isinstance(nodes[0].op, ops.Linear) and precision != "float"
        if is_group:
            fusions["+".join(label for label in labels if label != "Identity")] += 1
        for node, label in zip(nodes, labels, strict=True):
            work = multiply_accumulates(simulation.graph, node)
            group = nodes[-1].name if is_group else ""
            rows.append(Row(node.name, label, group, precision, reason, work))
    return Summary(tuple(rows), dict(fusions))


def _label(op: Any, layer: Any) -> str:
    match op:
        case ops.Linear():
            return _KINDS[op.kind]
        case ops.Affine(is_batch_norm=True):
            return "BatchNorm"
        case ops.Activation():
            return op.name.title().replace("_", "")
        case ops.Pool():
            return f"{op.kind.title()}Pool"
        case ops.FloatFallback() | ops.Move() if layer is not None:
            return type(layer).__name__
    return type(op).__name__
