"""The log in an object store, which cannot append: it is kept in memory, and uploaded now and then."""

import io
import re
import time
from typing import BinaryIO

from trainref.generators.references import Opaque
from trainref.storage import StorePath
from trainref.storage.base import Lock
from trainref.storage.lease import Lease
from trainref.training.log_file import LogFile, with_values

_UPLOAD_SECONDS = 30.0
_UPLOAD_SHARE = 0.02  # of the job's time, however long the log gets


class StoredLog(LogFile[StorePath], Opaque):
    """The search for a job's random generators stays out of its clients."""

    def _open(self) -> Lock:
        path = self._path
        names = re.compile(rf"{re.escape(path.stem)}(\.[0-9]+|\.undone)?{re.escape(path.suffix)}")
        lease = Lease(path.with_name(f".{path.name}.lock"), names, path)
        try:
            self._content = bytearray(super()._read(path))
        except BaseException:
            lease.release()
            raise
        self._is_uploaded, self._due = True, time.monotonic() + _UPLOAD_SECONDS
        return lease

    def append(self, line: str) -> None:
        self._change(len(self._content), line.encode() + b"\n")
        if time.monotonic() >= self._due:
            self.flush()

    def update_last(self, values: dict[str, object]) -> None:
        start = self._content.rfind(b"\n", 0, len(self._content) - 1) + 1
        if line := with_values(bytes(self._content[start:]), values):
            self._change(start, line)

    def flush(self) -> None:
        if not self._is_uploaded:
            began = time.monotonic()
            with self._storage.replace(self._path) as file:
                file.write(bytes(self._content))
            self._is_uploaded = True
            self._due = began + max(_UPLOAD_SECONDS, (time.monotonic() - began) / _UPLOAD_SHARE)

    def _read(self, path: StorePath) -> bytes:
        return bytes(self._content) if path == self._path else super()._read(path)

    def _reading(self, path: StorePath) -> BinaryIO:
        return io.BytesIO(self._read(path))

    def _extend(self, lines: list[bytes]) -> None:
        self._change(len(self._content), b"".join(lines))
        self.flush()

    def _cut_to(self, kept: list[bytes]) -> None:
        if (content := b"".join(kept)) != self._content:
            self._change(0, content)
            self.flush()

    def _write(self, path: StorePath, lines: list[bytes]) -> None:
        with self._storage.replace(path) as file:
            file.write(b"".join(lines))

    def _change(self, start: int, rest: bytes) -> None:
        self._content[start:] = rest
        self._is_uploaded = False
