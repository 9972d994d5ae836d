"""The ranks of an MPI job. GPU arrays go through NCCL if it can be used, and otherwise through the host.

Fault model: any rank may raise, exit, hang or be killed at any time. The job must then end, with the cause.
- An exception that nothing catches is printed, and aborts the job.
- An exit is one more collective, so a rank that is waiting in a different one raises.
- On a hang, the watchdog of a waiting rank names the late rank, and finally aborts the job.
- If a rank is killed, the launcher ends the others.
"""

import atexit
import contextlib
import functools
import math
import os
import pickle
import signal
import struct
import sys
import threading
import time
from collections.abc import Iterator
from types import TracebackType
from typing import Any, NoReturn

import numpy as np

from trainref.device import CPU, Array, device_of, to_host
from trainref.device.base import HostArray
from trainref.distributed.group import ProcessGroup, T
from trainref.distributed.nccl import Nccl, connect_gpus
from trainref.distributed.status import StatusExchange
from trainref.distributed.transport import Transport, empty_buffers, pickled, unpickled
from trainref.distributed.watchdog import EXIT, PendingWait, Watchdog
from trainref.ipc import flush_output

# The header of a collective: its name, the length of the value's pickle, and that pickle if it fits.
_NAME_BYTES, _INLINE_BYTES = 56, 192
_MESSAGE = struct.Struct(f"{_NAME_BYTES}sq{_INLINE_BYTES}s")
_OUTPUT_FLUSH_SECONDS = 0.2
_SECONDS_AFTER_THE_WATCHDOG = 5


class _ObjectChannel(ProcessGroup):
    """Passes objects on a communicator of its own, for one thread at a time."""

    def __init__(self, world: Any, watchdog: Watchdog, in_background: bool = False) -> None:
        self.rank, self.size, self._watchdog = world.Get_rank(), world.Get_size(), watchdog
        self._transport = Transport(world.Dup(), watchdog, in_background)
        self._pid, self._is_broken = os.getpid(), False

    def all_gather_object(self, operation: str, value: T) -> list[T]:
        payload = pickle.dumps(value)
        with self._communicating() as transport:
            transport.operation = operation
            messages = transport.all_gather_small(_MESSAGE.pack(operation.encode(), len(payload), payload))
            names, lengths, payloads = zip(*_MESSAGE.iter_unpack(messages), strict=True)
            if len(set(names)) > 1:
                raise RuntimeError(_out_of_step(names))
            if max(lengths) > _INLINE_BYTES:
                payloads = tuple(transport.all_gather(np.frombuffer(payload.ljust(max(lengths)), np.uint8)))
        return [pickle.loads(each) for each in payloads]

    def broadcast_object(self, operation: str, value: T) -> T:
        own = [] if self.rank else pickled(value)
        lengths = self.all_gather_object(operation, [part.size for part in own])[0]
        with self._communicating() as transport:
            parts = empty_buffers(lengths) if self.rank else own
            for part in parts:
                transport.broadcast(part)
        first: T = unpickled(parts) if self.rank else value
        return first

    def send_object(self, operation: str, value: object, rank: int) -> None:
        payload = np.frombuffer(pickle.dumps(value), np.uint8)
        with self._communicating() as transport:
            transport.operation = operation
            transport.exchange([(rank, np.array([payload.size], np.int64)), (rank, payload)], [])

    def receive_object(self, operation: str, rank: int) -> Any:
        with self._communicating() as transport:
            transport.operation = operation
            transport.exchange([], [(rank, length := np.empty(1, np.int64))])
            transport.exchange([], [(rank, payload := np.empty(length[0], np.uint8))])
        return pickle.loads(payload.data)

    @contextlib.contextmanager
    def _communicating(self) -> Iterator[Transport]:
        """After an error in this block, this rank no longer knows where the others are."""
        if os.getpid() != self._pid:
            raise RuntimeError("a fork of a rank, such as a DataLoader worker, cannot talk to other ranks")
        if self._is_broken:
            raise RuntimeError("the ranks are out of step after an earlier error; start the job again")
        self._is_broken, self._watchdog.thread = True, threading.get_ident()
        yield self._transport
        self._is_broken = False


class MpiGroup(_ObjectChannel):
    def __init__(self, mpi: Any, watchdog: Watchdog) -> None:
        # Communicators of our own, so that the user's MPI calls cannot interfere.
        super().__init__(mpi.COMM_WORLD, watchdog)
        self._world, self._has_left = mpi.COMM_WORLD, False
        self._status_exchange = StatusExchange(mpi, self._world.Dup())
        self._background: ProcessGroup | None = None
        allows_threads = mpi.Query_thread() == mpi.THREAD_MULTIPLE
        if allows_threads:
            watchdog.status_exchange, watchdog.abort = self._status_exchange, self.abort
        # This watchdog never runs. The real one times the training thread, when that waits for the other.
        background = _ObjectChannel(self._world, Watchdog(self.rank, self.size, watchdog.timeouts), True)
        if all(self._world.allgather(allows_threads)):
            self._background = background
        self._earlier_hook, sys.excepthook = sys.excepthook, self._end_job_on_error
        atexit.register(self.leave)
        # This is how MPI tells a library that the script itself is calling Finalize.
        mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=lambda *_: self._before_finalize()), None)

    def for_background(self) -> ProcessGroup | None:
        return self._background

    def waiting(self, operation: str) -> contextlib.AbstractContextManager[None]:
        self._transport.operation = operation
        return self._blocking()

    def share(self, array: HostArray, root: int) -> None:
        with self._communicating() as transport:
            transport.broadcast(array, root)

    def all_to_all(self, rows: Array) -> Array:
        if nccl := self._nccl_for(rows):
            with self._on_gpus(nccl):
                return nccl.all_to_all(rows)
        with self._communicating() as transport:
            received = transport.all_to_all(to_host(rows))
        return device_of(rows).upload(received)

    def all_gather(self, row: Array) -> Array:
        if nccl := self._nccl_for(row):
            with self._on_gpus(nccl):
                return nccl.all_gather(row)
        with self._communicating() as transport:
            received = transport.all_gather(to_host(row))
        return device_of(row).upload(received)

    def broadcast(self, array: Array) -> None:
        if nccl := self._nccl_for(array):
            with self._on_gpus(nccl):
                nccl.broadcast(array)
            return
        with self._communicating() as transport:
            host = to_host(array)
            transport.broadcast(host)
        if device_of(array) is not CPU:
            array[...] = device_of(array).upload(host)

    def _nccl_for(self, array: Array) -> Nccl | None:
        return None if device_of(array) is CPU else self._nccl

    @functools.cached_property
    def _nccl(self) -> Nccl | None:
        operation = self._transport.operation
        nccl = connect_gpus(self, self._blocking)
        self._transport.operation = operation
        return nccl

    @contextlib.contextmanager
    def _on_gpus(self, nccl: Nccl) -> Iterator[None]:
        """A call of NCCL may block, or leave the GPU waiting while this rank goes on."""
        with self._blocking():
            yield
        self._watchdog.gpu_wait = PendingWait(self._transport.operation, nccl.mark())

    @contextlib.contextmanager
    def _blocking(self) -> Iterator[None]:
        """Tell the watchdog about a wait outside the transport."""
        self._watchdog.wait = PendingWait(self._transport.operation)
        try:
            yield
        finally:
            self._watchdog.wait = None

    def _end_job_on_error(
        self, kind: type[BaseException], error: BaseException, tb: TracebackType | None
    ) -> None:
        if os.getpid() != self._pid or self._has_left:
            self._earlier_hook(kind, error, tb)
            return
        try:
            error.add_note(f"Raised on rank {self.rank} of {self.size}, which ends the job.")
            self._earlier_hook(kind, error, tb)
        finally:
            self.abort()

    def leave(self) -> None:
        """Exit normally. Other exit handlers may follow, and MPI then waits for them on all ranks."""
        if self._announce_exit():
            self._watchdog.has_left, self._watchdog.gpu_wait = True, None
            self._watchdog.abort = lambda: os._exit(1)
            self._watchdog.wait = PendingWait("an exit handler")
            end_process_after(self._watchdog.timeouts.timeout + _SECONDS_AFTER_THE_WATCHDOG)

    def _before_finalize(self) -> None:
        if self._announce_exit():
            self._watchdog.stop()

    def _announce_exit(self) -> bool:
        """Return False if this process is a fork, or has announced its exit already."""
        if os.getpid() != self._pid or self._has_left:
            return False
        self._has_left = True
        if self._is_broken:
            print(f"Rank {self.rank} exits out of step with the others, which ends the job.", file=sys.stderr)
            self.abort()
        flush_output()
        try:
            self.barrier(EXIT)
        except RuntimeError:
            # A rank that was waiting for something else raises now, and it has the traceback that matters.
            self._status_exchange.mute()
            return True
        except KeyboardInterrupt:
            print(f"Rank {self.rank} was interrupted at its exit, which ends the job.", file=sys.stderr)
            self.abort()
        sent, self._watchdog.status_exchange = np.array(self._status_exchange.mute()), None
        total = int(self._transport.all_to_all(sent).sum())
        with self._blocking():
            self._status_exchange.drain(total)
        return True

    def abort(self) -> NoReturn:
        flush_output()
        time.sleep(_OUTPUT_FLUSH_SECONDS)  # the launcher drops output that it has not yet forwarded
        self._world.Abort(1)
        os._exit(1)


def end_process_after(seconds: float) -> None:
    """Set a deadline that holds after Python has shut down, which is when mpi4py calls Finalize."""
    if math.isfinite(seconds) and signal.getsignal(signal.SIGALRM) == signal.SIG_DFL:
        signal.alarm(min(math.ceil(seconds), 2**31 - 1))


def _out_of_step(names: tuple[bytes, ...]) -> str:
    ranks: dict[str, list[str]] = {}
    for rank, name in enumerate(names):
        ranks.setdefault(name.rstrip(b"\0").decode(), []).append(str(rank))
    places = "; ".join(f"rank {', '.join(numbers)} at {name}" for name, numbers in ranks.items())
    return f"the ranks are out of step: {places}. All ranks must call the same collectives in the same order."
