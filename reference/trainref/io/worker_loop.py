"""A worker process: it detaches from the parent's state, then answers tasks until it is killed."""

import contextlib
import ctypes
import gc
import os
import signal
import sys
import traceback
from collections.abc import Callable
from io import FileIO, TextIOWrapper
from typing import Any, NoReturn

import numpy as np

from trainref.device import set_device
from trainref.device.current import staying_on_host
from trainref.io.channel import Channel
from trainref.io.exception_wrapper import ExceptionWrapper
from trainref.io.open_files import reopen
from trainref.io.packing import pack

with contextlib.suppress(ImportError):  # Windows has neither fcntl nor workers
    import fcntl

_old_streams: list[object] = []
# glibc's M_TRIM_THRESHOLD and M_MMAP_THRESHOLD, the second at its upper limit.
_HEAP_SETTINGS = {-1: 1 << 30, -3: 32 << 20}


def run_child(
    serve: Callable[[Any], Any], channel: Channel, lifeline: FileIO, mask: set[Any], positions: dict[int, int]
) -> NoReturn:
    try:
        gc.freeze()  # do not finalize the parent's garbage, or dirty its pages
        _reopen_output()
        _die_with_parent(lifeline)
        _leave_signals_to_parent()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        set_device("cpu")
        _renew_numpy_lock()
        reopen(positions)
        _keep_freed_memory()
        with staying_on_host():
            while True:
                _answer(serve, channel)
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)  # never return into the parent's code or run its exit handlers


def _answer(serve: Callable[[Any], Any], channel: Channel) -> None:
    task, returned = channel.receive()
    if returned:
        channel.take_back(returned)
    try:
        reply = pack(serve(task))
    except BaseException as error:
        reply = pack(ExceptionWrapper(error))
    channel.send(reply)


def _die_with_parent(lifeline: FileIO) -> None:
    """Unlike a watchdog thread this needs no GIL, and unlike PDEATHSIG it outlasts the forking thread."""
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    if lifeline.read(1) == b"":
        raise EOFError("the parent ended before the lifeline was set")


def _leave_signals_to_parent() -> None:
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if number in (signal.SIGINT, signal.SIGTERM) or callable(signal.getsignal(number)):
            # Not SIG_IGN, which programs that the dataset runs would inherit.
            signal.signal(number, lambda *_: None)
            signal.siginterrupt(number, False)


def _keep_freed_memory() -> None:
    """glibc would give a batch's memory back to the kernel, and the next batch would fault it in again."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        for parameter, size in _HEAP_SETTINGS.items():
            mallopt(parameter, size)


def _reopen_output() -> None:
    """A thread that was printing at the fork holds the old stream's lock forever."""
    for name in ("stdout", "stderr"):
        old = getattr(sys, name)
        with contextlib.suppress(AttributeError, OSError, ValueError):
            raw = FileIO(old.fileno(), "w", closefd=False)
            _old_streams.append(old)  # dropping it would flush it
            # Unbuffered, because a worker ends by SIGKILL.
            setattr(sys, name, TextIOWrapper(raw, old.encoding, "backslashreplace", write_through=True))


def _renew_numpy_lock() -> None:
    """Another thread may have held the global generator's lock at the fork."""
    global_stream: Any = np.random  # NumPy's stubs leave these two out
    global_stream.set_bit_generator(type(global_stream.get_bit_generator())(0))
