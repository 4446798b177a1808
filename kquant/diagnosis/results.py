"""What `compare` found, as data and as text."""

import json
import math
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from kquant.core import KQuantError
from kquant.core.terminal import decibels, table
from kquant.diagnosis.rows import LayerNoise, OutputNoise, Table
from kquant.exporting.staging import check_local


@dataclass(frozen=True, repr=False)
class Comparison:
    """Print it for tables, show it in a notebook, or `save` it.

    Attributes:
        sqnr: In dB, end to end against the float model, of the worst output.
        rounding_sqnr: In dB, against the quantized model's own float weights and before any
            final softmax, as the layers' figures are. None for an export.
        layers: In running order.
    """

    sqnr: float | None
    rounding_sqnr: float | None
    outputs: tuple[OutputNoise, ...]
    layers: tuple[LayerNoise, ...]
    samples: int
    ranking_samples: int

    @property
    def ranking(self) -> list[LayerNoise]:
        """The layers that make noise, worst first."""
        noisy = (row for row in self.layers if row.sensitivity is not None)
        return sorted(noisy, key=lambda row: -row.noise_share)

    def to_dict(self) -> dict[str, Any]:
        """For JSON, which has no infinity: an exact match is None."""
        fields = asdict(
            self, dict_factory=lambda xs: {k: None if v == math.inf else v for k, v in xs}
        )
        return {**fields, "ranking": [row.layer for row in self.ranking]}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def to_html(self) -> str:
        """One page with plots, which needs no other file and no network."""
        from kquant.diagnosis.page import page  # Matplotlib is slow to import.

        return page(self._repr_html_())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.html` or a `.json` file."""
        path = Path(path)
        check_local(path)
        render = {".html": self.to_html, ".json": self.to_json}.get(path.suffix.lower())
        if render is None:
            raise KQuantError(f"The path must end in .html or .json; received {str(path)!r}.")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(render(), encoding="utf-8")
        except OSError as error:
            raise KQuantError(
                f"Cannot write {str(path)!r}: {error.strerror}. Choose another path."
            ) from error

    def findings(self) -> list[str]:
        """The headline, in sentences."""
        lines = [f"End to end: {decibels(self.sqnr)} against float, on {self.samples} samples."]
        if self.rounding_sqnr is not None:
            lines.append(
                f"From rounding alone, before any softmax: {decibels(self.rounding_sqnr)}."
            )
        if worst := self.ranking[:3]:
            names = ", ".join(f"{row.layer!r} ({row.noise_share:.0%})" for row in worst)
            lines.append(f"Most of the noise, on {self.ranking_samples} samples: {names}.")
        return lines

    def output_table(self) -> Table:
        rows = [(y.name, decibels(y.sqnr), _percent(y.agreement, 1)) for y in self.outputs]
        return ("Output", "SQNR", "Same answer"), list(rows)

    def layer_table(self) -> Table:
        ranks = {id(row): str(rank) for rank, row in enumerate(self.ranking, 1)}
        columns = ("Layer", "Ops", "Runs in", "SQNR", "Clipped", "Alone", "Noise share", "Rank")
        return columns, [
            (
                *(row.layer, row.ops, row.precision),
                *(decibels(row.sqnr), _percent(row.clipping_rate, 3), decibels(row.sensitivity)),
                _percent(None if row.sensitivity is None else row.noise_share, 1),
                ranks.get(id(row), "-"),
            )
            for row in self.layers
        ]

    def __repr__(self) -> str:
        tables = [table(*part) for part in (self.layer_table(), self.output_table()) if part[1]]
        return "\n\n".join([*tables, "\n".join(self.findings())])

    def _repr_html_(self) -> str:
        from kquant.diagnosis.page import fragment

        tables = self.output_table(), self.layer_table()
        return fragment(self.findings(), *tables, self.layers, self.ranking)


def _percent(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:.{digits}%}"
