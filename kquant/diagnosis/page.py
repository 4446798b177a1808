"""A comparison as HTML. Every piece of a user's text is escaped here or by Matplotlib."""

from collections.abc import Sequence
from html import escape

from kquant.core.terminal import printable
from kquant.diagnosis import plots
from kquant.diagnosis.rows import LayerNoise, Table

# Scoped to one class, since a notebook shares its page with the fragment.
_STYLE = """
.kquant { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff;
  max-width: 62rem; margin: auto; padding: 1rem; overflow-wrap: anywhere }
.kquant h2 { font-size: 1.15rem; margin: 1.8rem 0 .2rem }
.kquant p { margin: .2rem 0 }
.kquant svg { width: 100%; height: auto }
.kquant .table { overflow-x: auto }
.kquant table { border-collapse: collapse; font-variant-numeric: tabular-nums }
.kquant th, .kquant td { padding: .2rem .7rem; border-bottom: 1px solid #dde2e8;
  text-align: right; white-space: nowrap }
.kquant .text { text-align: left }
"""


def page(body: str) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        "<title>kquant: int8 against float</title></head>"
        f"<body>{body}</body></html>"
    )


def fragment(
    findings: Sequence[str],
    output_table: Table,
    layer_table: Table,
    layers: Sequence[LayerNoise],
    ranking: Sequence[LayerNoise],
) -> str:
    parts = [
        "<h1>Int8 against float</h1>",
        *(f"<p>{escape(line)}</p>" for line in findings),
        "<h2>Outputs</h2>",
        _table(output_table, text_columns=1),
    ]
    if ranking:
        parts += [
            "<h2>Most sensitive layers</h2>",
            "<p>Labels give the outputs' SQNR when that layer alone is quantized.</p>",
            plots.ranking(ranking),
        ]
    if layers:
        parts += [
            "<h2>Through the model</h2>",
            "<p>Each layer's output, with the whole model quantized. Higher SQNR is better.</p>",
            plots.depth(layers),
            "<h2>Layers</h2>",
            _table(layer_table, text_columns=3),
        ]
    return f'<div class="kquant"><style>{_STYLE}</style>{"".join(parts)}</div>'


def _table(table: Table, text_columns: int) -> str:
    def row(tag: str, cells: tuple[str, ...]) -> str:
        kinds = ("text" if index < text_columns else "number" for index in range(len(cells)))
        return "".join(
            f'<{tag} class="{kind}">{escape(printable(cell))}</{tag}>'
            for kind, cell in zip(kinds, cells, strict=True)
        )

    columns, rows = table
    body = "".join(f"<tr>{row('td', cells)}</tr>" for cells in rows)
    head = f"<thead><tr>{row('th', columns)}</tr></thead>"
    return f'<div class="table"><table>{head}<tbody>{body}</tbody></table></div>'
