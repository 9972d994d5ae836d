"""Tells the watchdog about SIGTERM and Ctrl-C. Python's handlers cannot run while native code blocks."""

import contextlib
import ctypes
import math
import os
import signal
import time
from pathlib import Path

_is_stop_requested = False


def request_stop(requested: bool = True) -> None:
    """Note that the job will stop after this step, so that a hung rank gets only the grace period."""
    global _is_stop_requested
    _is_stop_requested = requested


def is_stop_requested() -> bool:
    return _is_stop_requested


class SignalListener:
    """Listens on Python's wakeup descriptor, unless that is in use or this is not the main thread."""

    def __init__(self) -> None:
        self._heard_at = -math.inf
        self._reader, self._writer = os.pipe()
        for end in (self._reader, self._writer):
            os.set_blocking(end, False)
        self._replace_wakeup(-1, self._writer)
        # A loader's worker gets signals of its own.
        os.register_at_fork(after_in_child=lambda: self._replace_wakeup(self._writer, -1))

    def seconds_since_last(self) -> float:
        """The time counts from the first call after the signal."""
        with contextlib.suppress(OSError):
            if {signal.SIGTERM, signal.SIGINT}.intersection(os.read(self._reader, 4096)):
                self._heard_at = time.monotonic()
        return time.monotonic() - self._heard_at

    @staticmethod
    def _replace_wakeup(old: int, new: int) -> None:
        with contextlib.suppress(ValueError, OSError):
            if (found := signal.set_wakeup_fd(new, warn_on_full_buffer=False)) != old:
                signal.set_wakeup_fd(found)


def fail_when_gforker_quits() -> None:
    """When a rank dies, MPICH's mpiexec.gforker sends the others SIGINT, and a second later SIGQUIT.

    It then exits with 0, unless one of them has exited with another status. A Trainer defers SIGINT.
    """
    with contextlib.suppress(OSError):
        if Path(f"/proc/{os.getppid()}/comm").read_bytes() == b"mpiexec.gforker\n":
            libc = ctypes.CDLL(None)
            libc.signal(signal.SIGQUIT, libc._exit)  # not a handler in Python, which native code would delay
