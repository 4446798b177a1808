"""Progress bars and tables. Users' text, such as layer names, is never read as markup."""

import math
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text


def progress() -> Progress:
    """Bars on standard error, which vanish when done and stay out of logs."""
    console = Console(stderr=True)
    is_watched = console.is_terminal or console.is_jupyter
    return Progress(console=console, transient=True, disable=not is_watched)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Plain text, as wide as its contents need."""
    qparams = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        qparams.add_row(*(Text(printable(str(cell))) for cell in row))
    console = Console(width=400, color_system=None, force_jupyter=False)
    with console.capture() as capture:
        console.print(qparams)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())


def decibels(value: float | None) -> str:
    return "-" if value is None else "exact" if value == math.inf else f"{value:.1f} dB"


def printable(text: str) -> str:
    """Control characters spelled out, so that a name cannot drive the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
