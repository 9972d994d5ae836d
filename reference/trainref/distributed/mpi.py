"""The ranks of an MPI job. GPU arrays go through NCCL if it can be used, and otherwise through the host.

Fault model: any rank may raise, exit or be killed at any time, and the job must then end, with the cause.
- An exception that nothing catches is printed, and aborts the job.
- An exit is one more meeting, so a rank that is waiting for something else raises.
- A death is the launcher's to see: it ends the other ranks.
"""

import atexit
import contextlib
import functools
import os
import pickle
import struct
import sys
import time
from collections.abc import Iterator
from types import TracebackType
from typing import Any, NoReturn

import numpy as np

from trainref.device import CPU, Array, device_of, to_host
from trainref.device.base import HostArray
from trainref.distributed.group import Group, T
from trainref.distributed.nccl import Nccl, connect_gpus

# A meeting's message: the operation's name, the length of the value's pickle, and that pickle if it fits.
_NAME_BYTES, _INLINE_BYTES = 56, 192
_MESSAGE = struct.Struct(f"{_NAME_BYTES}sq{_INLINE_BYTES}s")
_EXIT = "its exit"
# MPI's own waits spin, which starves the other ranks where they share cores, and hold back Ctrl-C.
_SECONDS_OF_YIELDING = 0.05
_SECONDS_OF_A_NAP = 0.0002
_SECONDS_FOR_LAST_WORDS = 0.2


class MpiGroup(Group):
    def __init__(self, mpi: Any) -> None:
        from mpi4py.util import pkl5

        self._world = mpi.COMM_WORLD
        self._comm = pkl5.Intracomm(
            self._world.Dup()
        )  # its own, so that the user's MPI calls cannot interfere
        self.rank, self.size = self._comm.Get_rank(), self._comm.Get_size()
        self._pid = os.getpid()
        self._is_broken = False
        self._is_finalized = mpi.Is_finalized
        self._earlier_hook, sys.excepthook = sys.excepthook, self._end_job_on_error
        atexit.register(self.leave)

    def meet(self, operation: str, value: T) -> list[T]:
        payload = pickle.dumps(value)
        messages = bytearray(self.size * _MESSAGE.size)
        with self._together():
            own = _MESSAGE.pack(operation.encode(), len(payload), payload)
            _wait(self._comm.Iallgather(own, messages))
            names, lengths, payloads = zip(*_MESSAGE.iter_unpack(messages), strict=True)
            if len(set(names)) > 1:
                raise RuntimeError(_out_of_step(names))
            if max(lengths) > _INLINE_BYTES:
                return list(self._comm.allgather(value))
        return [pickle.loads(each) for each in payloads]

    def gather(self, operation: str, value: T) -> list[T]:
        self.meet(operation, None)
        with self._together():
            return list(self._comm.gather(value) or [])

    def spread(self, operation: str, value: T) -> T:
        self.meet(operation, None)
        with self._together():
            first: T = self._comm.bcast(value)
        return value if self.rank == 0 else first

    def all_to_all(self, rows: Array) -> Array:
        if nccl := self._nccl_for(rows):
            return nccl.all_to_all(rows)
        with self._together():
            sent = to_host(rows)
            received = np.empty_like(sent)
            _wait(self._comm.Ialltoall(_bytes(sent), _bytes(received)))
        return device_of(rows).upload(received)

    def all_gather(self, row: Array) -> Array:
        if nccl := self._nccl_for(row):
            return nccl.all_gather(row)
        with self._together():
            sent = to_host(row)
            received = np.empty((self.size, *sent.shape), sent.dtype)
            _wait(self._comm.Iallgather(_bytes(sent), _bytes(received)))
        return device_of(row).upload(received)

    def broadcast(self, array: Array) -> None:
        if nccl := self._nccl_for(array):
            nccl.broadcast(array)
            return
        with self._together():
            host = to_host(array)
            _wait(self._comm.Ibcast(_bytes(host)))
        if device_of(array) is not CPU:
            array[...] = device_of(array).upload(host)

    def _nccl_for(self, array: Array) -> Nccl | None:
        return None if device_of(array) is CPU else self._nccl

    @functools.cached_property
    def _nccl(self) -> Nccl | None:
        return connect_gpus(self)

    @contextlib.contextmanager
    def _together(self) -> Iterator[None]:
        """After an error in here, this rank no longer knows where the others are."""
        if os.getpid() != self._pid:
            raise RuntimeError(
                "a fork of a rank, such as a DataLoader worker, cannot talk to the other ranks"
            )
        if self._is_broken:
            raise RuntimeError("the ranks lost step at an earlier error; start the job again")
        self._is_broken = True
        yield
        self._is_broken = False

    def _end_job_on_error(
        self, kind: type[BaseException], error: BaseException, tb: TracebackType | None
    ) -> None:
        if os.getpid() != self._pid or self._is_finalized():
            self._earlier_hook(kind, error, tb)
            return
        try:
            error.add_note(f"Raised on rank {self.rank} of {self.size}, which ends the job.")
            self._earlier_hook(kind, error, tb)
        finally:
            self.abort()

    def leave(self) -> None:
        atexit.unregister(self.leave)
        if os.getpid() != self._pid or self._is_finalized():
            return
        if self._is_broken:
            print(f"Rank {self.rank} exits out of step with the others, which ends the job.", file=sys.stderr)
            self.abort()
        _flush_output()
        # A rank that was waiting for something else raises now, and it has the traceback that matters.
        with contextlib.suppress(RuntimeError):
            self.meet(_EXIT, None)

    def abort(self) -> NoReturn:
        _flush_output()
        time.sleep(_SECONDS_FOR_LAST_WORDS)  # the launcher drops what it has not yet passed on
        self._world.Abort(1)
        os._exit(1)


def _wait(request: Any) -> None:
    started = time.monotonic()
    try:
        while not request.Test():
            if time.monotonic() - started < _SECONDS_OF_YIELDING:
                os.sched_yield()
            else:
                time.sleep(_SECONDS_OF_A_NAP)
    except BaseException:
        _unfinished.append(request)
        raise


# A request refers to its buffers, which MPI may still write.
_unfinished: list[Any] = []


def _bytes(array: HostArray) -> HostArray:
    return array.reshape(-1).view(np.uint8)


def _out_of_step(names: tuple[bytes, ...]) -> str:
    ranks: dict[str, list[str]] = {}
    for rank, name in enumerate(names):
        ranks.setdefault(name.rstrip(b"\0").decode(), []).append(str(rank))
    places = "; ".join(f"rank {', '.join(numbers)} at {name}" for name, numbers in ranks.items())
    return (
        f"the ranks are out of step: {places}. All ranks must make the same joint calls, in the same order."
    )


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
