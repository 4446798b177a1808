"""Plots as inline SVG, whose labels stay text that can be searched and copied."""

import io
import math
import warnings
from collections.abc import Sequence

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from kquant.core.terminal import printable
from kquant.diagnosis.rows import LayerNoise

_BARS, _TICKS, _LABEL_LENGTH = 15, 40, 36
_BLUE, _ORANGE = "#2a6fb0", "#d1651a"


def ranking(rows: Sequence[LayerNoise]) -> str:
    """The worst layers' shares of the noise."""
    rows = rows[:_BARS]
    figure = Figure((10, 0.8 + 0.28 * len(rows)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(range(len(rows)), [row.noise_share for row in rows], color=_BLUE)
    axes.bar_label(bars, [f"{row.sensitivity:.1f} dB" for row in rows], padding=4)
    axes.set_yticks(range(len(rows)), list(map(_label, rows)), parse_math=False, usetex=False)
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.02)
    axes.set_xlabel("Share of the noise")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    return _svg(figure)


def depth(rows: Sequence[LayerNoise]) -> str:
    """SQNR and clipping in running order."""
    figure = Figure((10, 5.5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    places = range(len(rows))
    top.plot(places, [row.sqnr for row in rows], ".-", color=_BLUE)
    top.set_ylabel("SQNR (dB)")
    top.grid(color="#e4e8ec")
    bottom.bar(places, [row.clipping_rate or 0 for row in rows], color=_ORANGE)
    bottom.set_ylabel("Clipped")
    bottom.set_ylim(0, max(bottom.get_ylim()[1] if any(r.clipping_rate for r in rows) else 0, 1e-4))
    bottom.yaxis.set_major_formatter(PercentFormatter(1))
    every = math.ceil(len(rows) / _TICKS)
    labels = list(map(_label, rows[::every]))
    bottom.set_xticks(places[::every], labels, rotation=90, size=8, parse_math=False, usetex=False)
    return _svg(figure)


def _label(row: LayerNoise) -> str:
    name = printable(row.layer)
    return name if len(name) <= _LABEL_LENGTH else f"…{name[1 - _LABEL_LENGTH :]}"


def _svg(figure: Figure) -> str:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser's fonts draw the text.
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text, format="svg", metadata=metadata)
    svg = text.getvalue()
    return svg[svg.index("<svg") :]
