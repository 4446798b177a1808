"""What was quantized and why, and what an export holds."""

import math
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

from kquant import ops
from kquant.graph import Node
from kquant.layers.simulation import Simulation
from kquant.model import QuantizedModel, require_quantized
from kquant.planner.cost import TOO_SMALL, multiply_accumulates, positions
from kquant.terminal import decibels, printable, table

COLLAPSE_SQNR = 6.0
"""In dB. Below it the noise is a quarter of the signal's power, and answers change."""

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


def summary(qmodel: QuantizedModel) -> Summary:
    """For each layer: its fused group, whether it runs in int8 or float, and why."""
    simulation = require_quantized(qmodel, "summary").simulation
    rows, fusions = [], Counter[str]()
    for step, layer in simulation.steps:
        nodes, precision = layer.contents.nodes, _PRECISIONS.get(step.mode, "float")
        reason = step.reason
        if step.mode == "static" and not simulation.grids.is_rounded(nodes[0].input):
            precision, reason = "float", TOO_SMALL
        labels = [_label(call.op, call.layer) for call in layer.contents.calls]
        is_group = isinstance(nodes[0].op, ops.Linear) and precision != "float"
        if is_group:
            fusions["+".join(label for label in labels if label != "Identity")] += 1
        for node, label in zip(nodes, labels, strict=True):
            work = _work(simulation, node)
            group = nodes[-1].name if is_group else ""
            rows.append(Row(node.name, label, group, precision, reason, work))
    return Summary(tuple(rows), dict(fusions))


def _work(simulation: Simulation, node: Node) -> int:
    """Multiply-accumulates. Kernels inside an opaque layer count once for each output position."""
    call = simulation.calls[node]
    if isinstance(node.op, ops.Opaque) and not node.op.is_light:
        kernels = (v for v in call.variables if "kernel" in v.name)
        return sum(math.prod(v.shape) for v in kernels) * positions(simulation.graph, node.output)
    return multiply_accumulates(simulation.graph, node)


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
        case ops.Opaque() | ops.Move() if layer is not None:
            return type(layer).__name__
    return type(op).__name__


@dataclass(frozen=True, repr=False)
class ExportReport:
    """What `export` wrote. Print it for a few lines of text.

    Attributes:
        size, float_size: In bytes, of the export and of the float model's weights.
        agreement_sqnr: In dB, of the written file against the simulation.
        calibration_sqnr: In dB, of the simulation against float; None if never measured.
        calibrated: False if the ranges came from `Config.default_range`.
    """

    path: str
    format: str
    fusions: dict[str, int]
    float_layers: dict[str, str]
    int8_share: float
    size: int
    float_size: int
    agreement_sqnr: float
    calibration_sqnr: float | None
    calibrated: bool

    @property
    def warnings(self) -> list[str]:
        """Why this export should not be shipped as it is."""
        found = []
        if not self.calibrated:
            found.append(
                "Not calibrated: the ranges are `default_range`. Use it to measure speed only."
            )
        if not self.fusions and any("kept whole" in why for why in self.float_layers.values()):
            found.append("Nothing was quantized: see the reasons for the float layers.")
        if self.calibration_sqnr is not None and self.calibration_sqnr < COLLAPSE_SQNR:
            found.append(
                f"Accuracy collapsed: the SQNR against float was {self.calibration_sqnr:.1f} dB at "
                "calibration. `kquant.compare` shows where; `kquant.autotune` or training mends it."
            )
        return found

    def to_dict(self) -> dict[str, Any]:
        """For JSON, which has no infinity: an exact match is None."""
        fields = {
            k: None if isinstance(v, float) and math.isinf(v) else v
            for k, v in asdict(self).items()
        }
        return {**fields, "warnings": self.warnings}

    def __repr__(self) -> str:
        lines = [
            *(f"WARNING: {warning}" for warning in self.warnings),
            f"Wrote {self.path} ({self.format}): {self.size / 1e6:.2f} MB, "
            f"from {self.float_size / 1e6:.2f} MB of float weights.",
            f"{self.int8_share:.1%} of the multiply-accumulates are int8.",
            *(f"  {count} x {pattern}" for pattern, count in self.fusions.items()),
        ]
        for reason, count in Counter(self.float_layers.values()).items():
            first = next(name for name, why in self.float_layers.items() if why == reason)
            lines.append(
                f"  float: {first}{f' and {count - 1} more' if count > 1 else ''}: {reason}"
            )
        lines.append(f"SQNR of the file against the simulation: {decibels(self.agreement_sqnr)}.")
        if self.calibration_sqnr is not None:
            lines.append(
                f"SQNR of int8 against float, at calibration: {decibels(self.calibration_sqnr)}."
            )
        return "\n".join(map(printable, lines))
