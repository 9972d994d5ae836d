"""`records.jsonl`, Paddle's list of snapshots. Here it follows the files, never the reverse."""

from __future__ import annotations

import json
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path

from trainref.serialization.atomic import atomic_write

FILE_NAME = "records.jsonl"


class Records:
    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self.times: dict[int, str] = {}  # by iteration

    def read(self) -> None:
        self.times = _read_times(self._path)

    def append(self, iteration: int, snapshot: Path) -> None:
        with self._path.open("ab") as file:
            file.write(self._line(iteration, snapshot))

    def rewrite(self, snapshots: Mapping[int, Path]) -> None:
        """List exactly these snapshots."""
        self.times = {each: time for each, time in self.times.items() if each in snapshots}
        content = b"".join(self._line(iteration, path) for iteration, path in snapshots.items())
        if content != _read(self._path):
            with atomic_write(self._path) as file:
                file.write(content)

    def _line(self, iteration: int, snapshot: Path) -> bytes:
        if iteration not in self.times:
            self.times[iteration] = str(datetime.fromtimestamp(snapshot.stat().st_mtime))
        record = {"time": self.times[iteration], "path": str(snapshot), "iteration": iteration}
        return json.dumps(record).encode() + b"\n"


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""


def _read_times(path: Path) -> dict[int, str]:
    times = {}
    for line in _read(path).splitlines():
        try:
            record = json.loads(line)
            times[int(record["iteration"])] = str(record["time"])
        except (ValueError, TypeError, KeyError, OverflowError):
            continue  # a torn line
    return times
