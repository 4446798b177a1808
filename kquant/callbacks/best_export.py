"""The note beside an `Int8Export` that tells a resumed run how good the export is.

It cannot live in the model: a checkpoint may be older than the export.
"""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from kquant.backend.distribute import is_chief
from kquant.exporting.report import ExportReport
from kquant.exporting.staging import staged
from kquant.model.model import QuantizedModel
from kquant.runtime.formats import SAVED_MODEL, format_of


@dataclass(frozen=True)
class Best:
    """An export and what it scored. `first_epoch` is where the run that wrote it began."""

    monitor: str
    value: float
    first_epoch: int
    report: ExportReport


def write_best(
    model: QuantizedModel, path: Path, monitor: str, value: float, first_epoch: int
) -> Best:
    """Export `model` to `path`, and note its score."""
    if not is_chief(model):  # It checks an export too, and throws that away.
        return Best(monitor, value, first_epoch, model.export(path))
    with staged(path, is_folder=format_of(path) is SAVED_MODEL) as draft:
        best = Best(monitor, value, first_epoch, replace(model.export(draft), path=""))
        # The note moves first and covers both exports, so it holds wherever a kill falls.
        notes = {**_current_note(path), _digest(draft): asdict(best)}
        with staged(_note_path(path), is_folder=False) as note:
            note.write_text(json.dumps(notes, indent=2))
    return replace(best, report=replace(best.report, path=str(path)))


def read_best(path: Path) -> Best | None:
    """None if there is no note, or if the export has been replaced since."""
    try:
        (note,) = _current_note(path).values()
        return Best(**{**note, "report": ExportReport(**{**note["report"], "path": str(path)})})
    except (ValueError, TypeError, KeyError):
        return None


def forget_best(model: QuantizedModel, path: Path) -> None:
    if is_chief(model):
        with suppress(OSError):  # There is none, or writing will report the fault.
            _note_path(path).unlink()


def has_export(path: Path) -> bool:
    return _main_file(path).is_file()


def _current_note(path: Path) -> dict[str, Any]:
    try:
        notes, digest = json.loads(_note_path(path).read_text()), _digest(path)
        return {digest: notes[digest]}
    except (OSError, ValueError, TypeError, KeyError):
        return {}


def _note_path(path: Path) -> Path:
    return Path(f"{path.resolve()}.best.json")


def _main_file(path: Path) -> Path:
    return path / "saved_model.pb" if path.is_dir() else path


def _digest(path: Path) -> str:
    with _main_file(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
