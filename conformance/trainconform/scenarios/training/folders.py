"""Reads and changes a run's files, as a user would."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path


def entries_under(path: Path) -> Iterator[Path]:
    """The path itself and, if it is a folder, all that is in it."""
    if path.exists():
        yield path
    for folder, folders, files in os.walk(path):
        yield from (Path(folder, name) for name in folders + files)


def contents(path: Path) -> dict[Path, bytes]:
    """The bytes of each file. A file that disappears meanwhile is left out."""
    found = {}
    for entry in entries_under(path):
        with contextlib.suppress(FileNotFoundError, IsADirectoryError):
            found[entry] = entry.read_bytes()
    return found


def copy(source: Path, destination: Path) -> None:
    """As `cp -a` would."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, destination, symlinks=True)
    else:
        shutil.copy2(source, destination)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()


def set_times(path: Path, seconds: float) -> None:
    for entry in entries_under(path):
        os.utime(entry, (seconds, seconds), follow_symlinks=False)
