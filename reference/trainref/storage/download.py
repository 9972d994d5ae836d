"""Reads an object as a file, in ranges that are fetched ahead in parallel. All are of one version."""

import errno
import io
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from trainref.storage.bucket import bucket_of
from trainref.storage.location import StorePath

_SMALL_BYTES = 256 * 1024
_RANGE_BYTES = 8 * 2**20
_AHEAD_BYTES = 40 * 2**20
_THREADS = 5


class Download(io.RawIOBase):
    """It reads ahead by twice what has been read in a row, so scattered reads waste little."""

    def __init__(self, path: StorePath) -> None:
        self._pool = ThreadPoolExecutor(_THREADS, "trainref-download")
        self._ranges: deque[tuple[int, int, Future[memoryview]]] = deque()  # adjoining, in order
        self._position = self._run_start = 0
        self._bucket, self._path = bucket_of(path), path
        try:
            first = self._bucket.get(path.key, (0, _SMALL_BYTES))
        except OSError as error:
            if error.errno != errno.ERANGE:
                raise
            first = self._bucket.get(path.key)  # an empty object has no range
        self._start, self.size, self._version = first

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        out = np.frombuffer(buffer, np.uint8)[: max(0, self.size - self._position)]
        done = 0
        while done < len(out):
            data = self._next_bytes(len(out) - done)[: len(out) - done]
            out[done : done + len(data)] = np.frombuffer(data, np.uint8)  # NumPy copies without the GIL
            done += len(data)
            self._position += len(data)
        return done

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._ranges.clear()
        super().close()

    def _next_bytes(self, wanted: int) -> memoryview:
        position, ranges = self._position, self._ranges
        if position < len(self._start):
            return self._start[position:]
        end = ranges[-1][1] if ranges else 0
        if not (ranges and ranges[0][0] <= position <= end):
            self._run_start = end = position
        while ranges and not ranges[0][0] <= position < ranges[0][1]:
            ranges.popleft()[2].cancel()
        ahead = min(max(2 * (position - self._run_start), wanted), _AHEAD_BYTES)
        while end < min(position + ahead, self.size):
            start, end = end, min(end + min(max(ahead, _SMALL_BYTES), _RANGE_BYTES), self.size)
            ranges.append((start, end, self._pool.submit(self._fetch, start, end)))
        start, _, data = ranges[0]
        return data.result()[position - start :]

    def _fetch(self, start: int, end: int) -> memoryview:
        data, size, version = self._bucket.get(self._path.key, (start, end), self._version)
        if (len(data), size, version.get("e_tag")) != (end - start, self.size, self._version.get("e_tag")):
            raise OSError(errno.ESTALE, "The object was changed meanwhile", str(self._path))
        return data
