"""Hearing SIGTERM and Ctrl-C in any thread. Python runs a handler only when the main thread is in Python."""

import contextlib
import ctypes
import math
import os
import signal
import time
from pathlib import Path


class SignalListener:
    """It listens on Python's wakeup descriptor, unless that is taken or this is not the main thread."""

    def __init__(self) -> None:
        self._heard_at = -math.inf
        self._reader, self._writer = os.pipe()
        for end in (self._reader, self._writer):
            os.set_blocking(end, False)
        self._replace_wakeup(-1, self._writer)
        # A loader's worker gets signals of its own.
        os.register_at_fork(after_in_child=lambda: self._replace_wakeup(self._writer, -1))

    def seconds_since_last(self) -> float:
        """Count from the first call after the signal."""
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

    It then exits with 0, unless one of them has exited with another status. A Trainer puts SIGINT off.
    """
    with contextlib.suppress(OSError):
        if Path(f"/proc/{os.getppid()}/comm").read_bytes() == b"mpiexec.gforker\n":
            libc = ctypes.CDLL(None)
            libc.signal(signal.SIGQUIT, libc._exit)  # not a handler in Python, which native code would delay
