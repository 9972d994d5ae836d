"""The pipe that strace prints to, which also pauses it."""

import fcntl
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path


class TracePipe:
    """The kernel stops strace inside each write to it, until the text has been dealt with.

    strace prints a call before it lets the caller go on, so that pauses the caller too. Its own way to stop
    a caller does not work with a seccomp filter, and shows in the caller as a signal.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.partial_line = ""
        """The beginning of a line: a call that has not returned."""
        path.unlink(missing_ok=True)
        os.mkfifo(path)
        self.descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)

    def claim(self, pid: int) -> None:
        """Call it before that process becomes strace."""
        fcntl.fcntl(self.descriptor, fcntl.F_SETOWN, pid)
        fcntl.fcntl(self.descriptor, fcntl.F_SETSIG, signal.SIGSTOP)
        fcntl.fcntl(self.descriptor, fcntl.F_SETFL, os.O_NONBLOCK | os.O_ASYNC)

    def pass_lines(self, on_line: Callable[[str], None]) -> None:
        """Call it when the pipe is readable. strace stays stopped until `resume`."""
        self._drain(fcntl.fcntl(self.descriptor, fcntl.F_GETOWN), on_line)

    def resume(self) -> None:
        _signal(fcntl.fcntl(self.descriptor, fcntl.F_GETOWN), signal.SIGCONT)

    def hold(self, on_line: Callable[[str], None]) -> None:
        """Pass the last lines, and keep strace stopped."""
        tracer = fcntl.fcntl(self.descriptor, fcntl.F_GETOWN)
        _signal(tracer, signal.SIGSTOP)
        self._drain(tracer, on_line)

    def release(self) -> None:
        fcntl.fcntl(self.descriptor, fcntl.F_SETFL, os.O_NONBLOCK)
        fcntl.fcntl(self.descriptor, fcntl.F_SETOWN, 0)

    def close(self) -> None:
        os.close(self.descriptor)
        self.path.unlink(missing_ok=True)

    def _drain(self, tracer: int, on_line: Callable[[str], None]) -> None:
        if tracer:
            # The text arrives a moment before the stop, which an early SIGCONT would not undo.
            with suppress(ChildProcessError):
                os.waitid(os.P_PID, tracer, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        with suppress(BlockingIOError):
            text = self.partial_line + os.read(self.descriptor, 1 << 16).decode(errors="replace")
            *lines, self.partial_line = text.split("\n")
            for line in lines:
                on_line(line)


def _signal(tracer: int, number: signal.Signals) -> None:
    if tracer:
        with suppress(ProcessLookupError):
            os.kill(tracer, number)
