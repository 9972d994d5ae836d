"""Moves bytes between ranks with non-blocking MPI calls, in pieces whose size fits any MPI's count."""

import os
import pickle
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from trainref.device.base import HostArray
from trainref.distributed.watchdog import PendingWait, Watchdog
from trainref.ipc import pickle_out_of_band

# Before MPI 4, and so in Open MPI 5, a count is a C int.
MAX_BYTES = 2**30
_LARGE_ARRAY_BYTES = 2**16
# MPI's own waits spin, which starves the other ranks where they share cores, and hold back Ctrl-C.
_YIELD_SECONDS = 0.05
_SLEEP_SECONDS = 0.0002
# A few bytes need no tests to move on. If they take longer, another rank is busy, as with a file.
_SMALL_YIELD_SECONDS = 0.002
# Each test takes the GIL from the thread that trains.
_BACKGROUND_YIELD_SECONDS = 0.001
_BACKGROUND_SLEEP_SECONDS = 0.002

# A request refers to its buffers, which MPI may still write.
_unfinished: dict[int, Any] = {}


class Transport:
    """Arrays are contiguous and on the host."""

    def __init__(self, comm: Any, watchdog: Watchdog, in_background: bool = False) -> None:
        self._yield_seconds = _BACKGROUND_YIELD_SECONDS if in_background else _YIELD_SECONDS
        self._sleep_seconds = _BACKGROUND_SLEEP_SECONDS if in_background else _SLEEP_SECONDS
        self._comm, self._watchdog = comm, watchdog
        self._ranks = range(comm.Get_size())
        self.operation = ""  # the current collective, for the watchdog

    def all_gather_small(self, own: bytes) -> bytearray:
        """Return all ranks' bytes, end to end."""
        received = bytearray(len(self._ranks) * len(own))
        self._wait(self._comm.Iallgather(own, received), _SMALL_YIELD_SECONDS)
        return received

    def all_gather(self, row: HostArray) -> HostArray:
        received = np.empty((len(self._ranks), *row.shape), row.dtype)
        if received.nbytes <= MAX_BYTES:
            self._wait(self._comm.Iallgather(_bytes(row), _bytes(received)))
        else:
            self.exchange(((rank, row) for rank in self._ranks), self._by_rank(received))
        return received

    def all_to_all(self, rows: HostArray) -> HostArray:
        received = np.empty_like(rows)
        if rows.nbytes <= MAX_BYTES:
            self._wait(self._comm.Ialltoall(_bytes(rows), _bytes(received)))
        else:
            self.exchange(self._by_rank(rows), self._by_rank(received))
        return received

    def broadcast(self, array: HostArray, root: int = 0) -> None:
        for piece in _pieces(array):
            self._wait(self._comm.Ibcast(piece, root))

    def exchange(
        self, sends: Iterable[tuple[int, HostArray]], receives: Iterable[tuple[int, HostArray]]
    ) -> None:
        """Each array goes to its rank, or comes from it. Between two ranks they keep their order."""
        requests = [self._comm.Irecv(piece, rank) for rank, array in receives for piece in _pieces(array)]
        requests += [self._comm.Isend(piece, rank) for rank, array in sends for piece in _pieces(array)]
        _unfinished[id(requests)] = requests
        for request in requests:
            self._wait(request)
        del _unfinished[id(requests)]

    def _by_rank(self, rows: HostArray) -> Iterable[tuple[int, HostArray]]:
        return enumerate(rows.reshape(len(self._ranks), -1))

    def _wait(self, request: Any, yield_seconds: float = _YIELD_SECONDS) -> None:
        if request.Test():
            return
        yields_until = time.monotonic() + min(yield_seconds, self._yield_seconds)
        try:
            self._watchdog.wait = PendingWait(self.operation)
            while not request.Test():
                if time.monotonic() < yields_until:
                    os.sched_yield()
                else:
                    time.sleep(self._sleep_seconds)
        except BaseException:
            _unfinished[id(request)] = request
            raise
        finally:
            self._watchdog.wait = None


def pickled(value: object) -> list[HostArray]:
    return [np.frombuffer(part, np.uint8) for part in pickle_out_of_band(value, _LARGE_ARRAY_BYTES)]


def empty_buffers(lengths: Sequence[int]) -> list[HostArray]:
    return [np.empty(length, np.uint8) for length in lengths]


def unpickled(parts: Sequence[HostArray]) -> Any:
    return pickle.loads(parts[0].data, buffers=parts[1:])


def _bytes(array: HostArray) -> HostArray:
    return array.reshape(-1).view(np.uint8)


def _pieces(array: HostArray) -> Iterator[HostArray]:
    full = _bytes(array)
    return (full[start : start + MAX_BYTES] for start in range(0, full.size, MAX_BYTES))
