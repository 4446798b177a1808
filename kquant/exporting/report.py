"""What an export holds."""

import math
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

from kquant.core.terminal import decibels, printable

COLLAPSE_SQNR = 6.0
"""In dB. Below it the noise is a quarter of the signal's power, and answers change."""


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
    has_whole_blocks: bool = False

    @property
    def warnings(self) -> list[str]:
        """Why this export should not be shipped as it is."""
        found = []
        if not self.calibrated:
            found.append(
                "Not calibrated: the ranges are `default_range`. Use it to measure speed only."
            )
        if not self.fusions and self.has_whole_blocks:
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
