"""`records.jsonl`, Paddle's list of snapshots. It is derived from the files in the folder."""

import json
from collections.abc import Callable, Set
from datetime import datetime

from trainref.storage import Location, storage_of

FILE_NAME = "records.jsonl"


class Records:
    def __init__(self, folder: Location, file_of: Callable[[int], Location]) -> None:
        self._path, self._storage = folder / FILE_NAME, storage_of(folder)
        self._file_of = file_of
        self._lines: dict[int, bytes] = {}  # kept, since thousands may be written at each save
        self.times: dict[int, str] = {}  # by iteration

    def read(self) -> None:
        self.times, self._lines = _read_times(self._path), {}

    def append(self, iteration: int) -> None:
        self._storage.append(self._path, self._line(iteration))

    def rewrite(self, iterations: Set[int]) -> None:
        """List exactly these snapshots."""
        for gone in self.times.keys() - iterations:
            del self.times[gone]
            self._lines.pop(gone, None)
        for new in iterations - self._lines.keys():
            self._lines[new] = self._line(new)
        content = b"".join(map(self._lines.__getitem__, sorted(self._lines)))
        if content != _read(self._path):
            with self._storage.replace(self._path) as file:
                file.write(content)

    def _line(self, iteration: int) -> bytes:
        snapshot = self._file_of(iteration)
        if iteration not in self.times:
            self.times[iteration] = str(datetime.fromtimestamp(self._storage.modified(snapshot)))
        record = {"time": self.times[iteration], "path": str(snapshot), "iteration": iteration}
        return json.dumps(record).encode() + b"\n"


def _read(path: Location) -> bytes:
    try:
        return storage_of(path).read(path)
    except FileNotFoundError:
        return b""


def _read_times(path: Location) -> dict[int, str]:
    times = {}
    for line in _read(path).splitlines():
        try:
            record = json.loads(line)
            times[int(record["iteration"])] = str(record["time"])
        except (ValueError, TypeError, KeyError, OverflowError):
            continue  # a torn line
    return times
