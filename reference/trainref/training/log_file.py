"""A JSON-lines file that holds one job's history. No line of another run is ever lost.

A line that does not belong in `log.jsonl` is moved to a file beside it, and synced there before it is
removed:

- `log.1.jsonl`, `log.2.jsonl`, ...: another job's lines. That job takes them back when it resumes.
- `log.undone.jsonl`: lines of steps that a restart rolled back, until they have been written again.
"""

import itertools
import json
import logging
import mmap
import os
import re
import stat
from pathlib import Path
from typing import Any

from trainref.serialization.atomic import atomic_write, make_folders
from trainref.training.path_lock import PathLock

logger = logging.getLogger(__name__)


class LogFile:
    """Locks the file until `close`."""

    def __init__(self, path: Path) -> None:
        make_folders(path.parent)
        path.touch()
        self._path = path
        self._undone = self._beside("undone")
        self._lock = PathLock(path)

    def begin_job(self) -> None:
        """Move the lines of an earlier job to a file of their own."""
        kept, cut = self._split(0)
        if cut:
            target = next(path for path in map(self._beside, itertools.count(1)) if not path.exists())
            self._write(target, cut)
            logger.warning("%s had the lines of an earlier run, now moved to %s", self._path, target.name)
        self._cut_to(kept)

    def resume_job(self, last_iteration: int, first_line: str | None) -> None:
        """Keep the job's lines up to `last_iteration`. Its `first_line` tells them from another job's."""
        if first_line is not None:
            self._take_back(_record(first_line.encode()))
        kept, cut = self._split(last_iteration)
        if cut:
            self._write(self._undone, _lines(self._undone) + cut)
        self._cut_to(kept)

    def first_line(self) -> str | None:
        with self._path.open("rb") as file:
            return next((json.dumps(_record(line)) for line in file if _iteration(line) > 0), None)

    def append(self, line: str) -> None:
        with self._path.open("ab") as file:
            file.write(line.encode() + b"\n")

    def update_last(self, values: dict[str, Any]) -> None:
        """Add to the last line, if it is of the same iteration. One write, so a kill cannot lose the line."""
        with self._path.open("r+b") as file:
            if not file.seek(0, os.SEEK_END):
                return
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                start = content.rfind(b"\n", 0, len(content) - 1) + 1
                old = content[start:]
            if _iteration(old) == values["iteration"]:
                file.seek(start)
                file.write(json.dumps(_record(old) | values).encode().ljust(len(old) - 1) + b"\n")

    def close(self) -> None:
        try:
            if undone := _lines(self._undone):
                written = set(map(_without_time, _lines(self._path)))
                if left := [line for line in undone if _without_time(line) not in written]:
                    self._write(self._undone, left)
                else:
                    self._undone.unlink()
        finally:
            self._lock.release()

    def _take_back(self, first: dict[str, Any]) -> None:
        numbered = re.compile(rf"{re.escape(self._path.stem)}\.[0-9]+{re.escape(self._path.suffix)}")
        moved = [path for path in self._path.parent.iterdir() if numbered.fullmatch(path.name)]
        # A kill may have left a part of them in a second file.
        if own := [path for path in moved if _first_record(path) == first]:
            source = max(own, key=lambda path: path.stat().st_size)
            self.begin_job()
            with self._path.open("ab") as file:
                file.writelines(_lines(source))
                file.flush()
                os.fsync(file.fileno())
            source.unlink()

    def _split(self, last_iteration: int) -> tuple[list[bytes], list[bytes]]:
        """The lines before the first that is later than `last_iteration`, and the rest."""
        lines = _lines(self._path)
        later = (index for index, line in enumerate(lines) if _iteration(line) > last_iteration)
        cut = next(later, len(lines))
        return lines[:cut], lines[cut:]

    def _cut_to(self, kept: list[bytes]) -> None:
        # In place, so that the lock, a link and `tail -f` stay with it.
        size = sum(map(len, kept))
        if size < self._path.stat().st_size:
            os.truncate(self._path, size)
        elif size > self._path.stat().st_size:
            self.append("")  # the last line lacked only its end

    def _write(self, path: Path, lines: list[bytes]) -> None:
        with atomic_write(path, stat.S_IMODE(self._path.stat().st_mode)) as file:
            file.writelines(lines)

    def _beside(self, label: object) -> Path:
        return self._path.with_name(f"{self._path.stem}.{label}{self._path.suffix}")


def _lines(path: Path) -> list[bytes]:
    """Return the lines with their newlines, without a last one that a kill has truncated."""
    if not path.is_file():
        return []
    *whole, rest = path.read_bytes().split(b"\n")
    is_torn = not rest or (rest.startswith((b"{", b"\0")) and not _record(rest))
    return [line + b"\n" for line in (whole if is_torn else [*whole, rest])]


def _first_record(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return _record(file.readline())


def _record(line: bytes) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except ValueError:
        return {}
    return record if isinstance(record, dict) else {}


def _iteration(line: bytes) -> float:
    """Return 0 for a line that trainref did not write, so that it stays."""
    iteration = _record(line).get("iteration")
    return iteration if isinstance(iteration, int | float) else 0


def _without_time(line: bytes) -> str | bytes:
    return json.dumps(record | {"elapsed_time": 0}) if (record := _record(line)) else line
