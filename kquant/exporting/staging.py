"""Writes an export aside and moves it into place, so that a failure never costs the old one."""

import ctypes
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kquant.core import KQuantError
from kquant.core.interface import INTERFACE_FILE

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def staged(path: Path, is_folder: bool) -> Iterator[Path]:
    """A path to write to. If the block succeeds, what it wrote replaces `path`."""
    try:
        check_replaceable(path, is_folder)
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".kquant-", dir=path.parent) as aside:
            draft = Path(aside, f"new{path.suffix}")
            yield draft
            _keep_modes(path, draft)
            if is_folder and Path.cwd().is_relative_to(path):
                _move_into(draft, path)
            elif is_folder and path.exists():
                _carry_over_strays(path, draft)
                _exchange(draft, path)
            else:
                os.replace(draft, path)
    except OSError as error:
        raise KQuantError(
            f"Cannot write {str(path)!r}: {error.strerror or error}. Free some space or choose "
            "another path; any earlier export is unchanged."
        ) from error


def check_local(path: Path) -> None:
    """`Path` would take "gs://bucket" for a folder called "gs:", and lose the export there."""
    if re.match(r"[a-z][a-z0-9]+:/", path.as_posix()):
        raise KQuantError(
            f"{path.parts[0]}// is not a local path. Export to a local one, and then copy it."
        )


def check_replaceable(path: Path, is_folder: bool) -> None:
    check_local(path)
    if not path.exists():
        return
    if path.is_dir() != is_folder:
        kind = "folder" if path.is_dir() else "file"
        raise KQuantError(f"{str(path)!r} is a {kind}, and the export is not. Choose another path.")
    if is_folder and any(path.iterdir()) and not (path / INTERFACE_FILE).is_file():
        raise KQuantError(
            f"{str(path)!r} holds files, and is not a kquant export. "
            "Choose a new or empty folder, or delete this one yourself."
        )


def _keep_modes(old: Path, new: Path) -> None:
    for file in (new, *new.rglob("*")):
        if (earlier := old / file.relative_to(new)).exists():
            shutil.copymode(earlier, file)


def _move_into(new: Path, old: Path) -> None:
    """File by file, since replacing the working folder would strand this process and its shell."""
    for file in sorted(file for file in new.rglob("*") if file.is_file()):
        (target := old / file.relative_to(new)).parent.mkdir(exist_ok=True)
        os.replace(file, target)


def _carry_over_strays(old: Path, new: Path) -> None:
    """Keep what the user has put beside the old export's own files."""

    def already_written(folder: str, names: list[str]) -> list[str]:
        within = new / Path(folder).relative_to(old)
        return [name for name in names if (within / name).is_file()]

    shutil.copytree(old, new, symlinks=True, ignore=already_written, dirs_exist_ok=True)


def _exchange(new: Path, old: Path) -> None:
    """Swap two folders: in one step on Linux, so that even a kill leaves a whole export."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    if swap and swap(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(old), _RENAME_EXCHANGE) == 0:
        return
    parked = new.with_name("old")
    old.rename(parked)
    try:
        new.rename(old)
    except BaseException:
        parked.rename(old)
        raise
