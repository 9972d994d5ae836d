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
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, BinaryIO, Generic, TypeVar

from trainref.storage import StorePath, storage_of
from trainref.storage.atomic import atomic_write
from trainref.storage.base import Lock
from trainref.storage.path_lock import PathLock

logger = logging.getLogger(__name__)


P = TypeVar("P", Path, StorePath)


class LogFile(ABC, Generic[P]):
    """Locks the file until `close`."""

    def __init__(self, path: P) -> None:
        self._storage = storage_of(path)
        self._storage.make_folders(path.parent)
        self._path: P = path
        self._undone: P = self._beside("undone")
        self._lock = self._open()

    def begin_job(self) -> None:
        """Move the lines of an earlier job to a file of their own."""
        kept, cut = self._split(0)
        if cut:
            target = next(itertools.filterfalse(self._storage.exists, map(self._beside, itertools.count(1))))
            self._write(target, cut)
            logger.warning("%s had the lines of an earlier run, now moved to %s", self._path, target.name)
        self._cut_to(kept)

    def resume_job(self, last_iteration: int, first_line: str | None) -> None:
        """Keep the job's lines up to `last_iteration`. Its `first_line` tells them from another job's."""
        if first_line is not None:
            self._take_back(_record(first_line.encode()))
        kept, cut = self._split(last_iteration)
        if cut:
            self._write(self._undone, self._lines(self._undone) + cut)
        self._cut_to(kept)

    def first_line(self) -> str | None:
        with self._reading(self._path) as file:
            return next((json.dumps(_record(line)) for line in file if _iteration(line) > 0), None)

    @abstractmethod
    def append(self, line: str) -> None: ...

    @abstractmethod
    def update_last(self, values: dict[str, Any]) -> None:
        """Add to the last line, if it is of the same iteration."""

    @abstractmethod
    def flush(self) -> None:
        """Make the lines so far survive a kill."""

    def close(self) -> None:
        try:
            self.flush()
            if undone := self._lines(self._undone):
                written = set(map(_without_time, self._lines(self._path)))
                if left := [line for line in undone if _without_time(line) not in written]:
                    self._write(self._undone, left)
                else:
                    self._storage.remove(self._undone)
        finally:
            self._lock.release()

    @abstractmethod
    def _open(self) -> Lock: ...

    @abstractmethod
    def _reading(self, path: P) -> BinaryIO: ...

    @abstractmethod
    def _extend(self, lines: list[bytes]) -> None:
        """Append durably."""

    @abstractmethod
    def _cut_to(self, kept: list[bytes]) -> None: ...

    @abstractmethod
    def _write(self, path: P, lines: list[bytes]) -> None:
        """Replace a file beside the log."""

    def _take_back(self, first: dict[str, Any]) -> None:
        numbered = re.compile(rf"{re.escape(self._path.stem)}\.[0-9]+{re.escape(self._path.suffix)}")
        names = filter(numbered.fullmatch, self._storage.list(self._path.parent).names)
        # A kill may have left a part of them in a second file.
        if own := [path for path in map(self._path.with_name, names) if self._first_record(path) == first]:
            source = max(own, key=self._storage.size)
            self.begin_job()
            self._extend(self._lines(source))
            self._storage.remove(source)

    def _split(self, last_iteration: int) -> tuple[list[bytes], list[bytes]]:
        """The lines before the first that is later than `last_iteration`, and the rest."""
        lines = self._lines(self._path)
        later = (index for index, line in enumerate(lines) if _iteration(line) > last_iteration)
        cut = next(later, len(lines))
        return lines[:cut], lines[cut:]

    def _beside(self, label: object) -> P:
        return self._path.with_name(f"{self._path.stem}.{label}{self._path.suffix}")

    def _lines(self, path: P) -> list[bytes]:
        """Return the lines with their newlines, without a last one that a kill has truncated."""
        *whole, rest = self._read(path).split(b"\n")
        is_torn = not rest or (rest.startswith((b"{", b"\0")) and not _record(rest))
        return [line + b"\n" for line in (whole if is_torn else [*whole, rest])]

    def _read(self, path: P) -> bytes:
        return self._storage.read(path) if self._storage.is_file(path) else b""

    def _first_record(self, path: P) -> dict[str, Any]:
        with self._reading(path) as file:
            return _record(file.readline())


class DiskLog(LogFile[Path]):
    def _open(self) -> Lock:
        self._path.touch()
        return PathLock(self._path)

    def append(self, line: str) -> None:
        self._storage.append(self._path, line.encode() + b"\n")

    def update_last(self, values: dict[str, Any]) -> None:
        """It is one write, so a kill cannot lose the line."""
        with self._path.open("r+b") as file:
            if not file.seek(0, os.SEEK_END):
                return
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                start = content.rfind(b"\n", 0, len(content) - 1) + 1
                old = content[start:]
            if line := with_values(old, values):
                file.seek(start)
                file.write(line)

    def flush(self) -> None:
        """Each line was written at once."""

    def _reading(self, path: Path) -> BinaryIO:
        return path.open("rb")

    def _extend(self, lines: list[bytes]) -> None:
        with self._path.open("ab") as file:
            file.writelines(lines)
            file.flush()
            os.fsync(file.fileno())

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


def with_values(line: bytes, values: dict[str, Any]) -> bytes | None:
    """Return the line with `values` added, and no shorter, or None if it is of another iteration."""
    if _iteration(line) != values["iteration"]:
        return None
    return json.dumps(_record(line) | values).encode().ljust(len(line) - 1) + b"\n"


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
