"""What `compare` found, as data and as text."""

import json
import math
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from kquant.errors import KQuantError
from kquant.staging import check_local
from kquant.terminal import decibels, table

Table = tuple[tuple[str, ...], list[tuple[str, ...]]]


@dataclass(frozen=True)
class OutputNoise:
    """One output against the float model's.

    Attributes:
        sqnr: In dB; None if the output is not a float.
        agreement: The share of equal answers: the argmax of the last axis, or the value itself
            if it is not a float. None for a single float.
    """

    name: str
    sqnr: float | None
    agreement: float | None


@dataclass(frozen=True)
class LayerNoise:
    """One input, fused group or other layer whose result is rounded.

    Attributes:
        layer: The name for a `Rule`; a group goes by its first layer.
        sqnr: In dB, of its output with the whole model quantized.
        clipping_rate: The share of its output beyond the grid; None if that is not rounded.
        sensitivity: In dB, of the model's outputs with this layer alone quantized. Lower is
            worse. None if only its readers round its output.
        noise_share: Its share of the noise that all layers make alone.
        work: Multiply-accumulates for one sample, or output elements if it has none.
    """

    layer: str
    ops: str
    precision: str
    sqnr: float
    clipping_rate: float | None
    sensitivity: float | None
    noise_share: float
    work: int


@dataclass(frozen=True, repr=False)
class Comparison:
    """Print it for tables, show it in a notebook, or `save` it.

    Attributes:
        sqnr: In dB, end to end against the float model, with outputs weighted equally.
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

        return page(self)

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

        return fragment(self)


def _percent(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:.{digits}%}"
