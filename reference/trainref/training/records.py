"""`records.jsonl`, Paddle's list of snapshots. It is derived from the files in the folder."""

import json
from collections.abc import Callable, Set
from datetime import datetime
from pathlib import Path

from trainref.serialization.atomic import atomic_write

FILE_NAME = "records.jsonl"


class Records:
    def __init__(self, folder: Path, file_of: Callable[[int], Path]) -> None:
        self._path = folder / FILE_NAME
        self._file_of = file_of
        self._lines: dict[int, bytes] = {}  # kept, since thousands may be written at each save
        self.times: dict[int, str] = {}  # by iteration

    def read(self) -> None:
        self.times, self._lines = _read_times(self._path), {}

    def append(self, iteration: int) -> None:
        with self._path.open("ab") as file:
            file.write(self._line(iteration))

    def rewrite(self, iterations: Set[int]) -> None:
        """List exactly these snapshots."""
        for gone in self.times.keys() - iterations:
            del self.times[gone]
            self._lines.pop(gone, None)
        for new in iterations - self._lines.keys():
            self._lines[new] = self._line(new)
        content = b"".join(map(self._lines.__getitem__, sorted(self._lines)))
        if content != _read(self._path):
            with atomic_write(self._path) as file:
                file.write(content)

    def _line(self, iteration: int) -> bytes:
        snapshot = self._file_of(iteration)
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
