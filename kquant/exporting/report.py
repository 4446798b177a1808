"""What an export holds."""

import math
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

from kquant.core.terminal import decibels, printable


@dataclass(frozen=True, repr=False)
class ExportReport:
    """What `export` wrote. Print it for a few lines of text.

    Attributes:
        size, float_size: In bytes, of the export and of the float model's weights.
        agreement_sqnr: In dB, of the written file against the simulation; None if never run.
        calibration_sqnr: In dB, of the simulation against float; None if never measured.
        calibrated: False if the ranges came from `Config.default_range`.
        sqnr: In dB, of the written file against the float model; None without real samples.
        unrounded: Layers whose results this format would round, at too great a loss, and does not.
        unchecked: What the check could not cover.
        warnings: Why this export should not be shipped as it is.
    """

    path: str
    format: str
    fusions: dict[str, int]
    float_layers: dict[str, str]
    int8_share: float
    size: int
    float_size: int
    agreement_sqnr: float | None
    calibration_sqnr: float | None
    calibrated: bool
    sqnr: float | None = None
    unrounded: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """For JSON, which has no infinity: an exact match is None."""
        return {k: None if v == math.inf else v for k, v in asdict(self).items()}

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
        if self.unrounded:
            lines.append(f"  not rounded in this file, for accuracy: {', '.join(self.unrounded)}")
        lines += [f"Not checked. {sentence}" for sentence in self.unchecked]
        if self.agreement_sqnr is not None:
            inputs = ", on made-up input" if self.sqnr is None else ""
            figure = decibels(self.agreement_sqnr)
            lines.append(f"SQNR of the file against the simulation{inputs}: {figure}.")
        if self.sqnr is not None:
            lines.append(f"SQNR of the file against float, on real samples: {decibels(self.sqnr)}.")
        elif self.calibration_sqnr is not None:
            lines.append(
                f"SQNR of int8 against float, at calibration: {decibels(self.calibration_sqnr)}."
            )
        return "\n".join(map(printable, lines))
