"""The pipe that strace prints to, and by which it can be held."""

import fcntl
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_STOPPING_SECONDS = 1e-5


class TracePipe:
    """With `hold`, the kernel stops strace inside each write to it, until the line has been dealt with.

    strace prints a call before it lets the caller go on, so that holds the command too. Its own way to stop
    a caller does not work with a seccomp filter, without which importing PyTorch takes three times as long.
    """

    def __init__(self, path: Path, hold: bool) -> None:
        self.path = path
        self._hold = hold
        self._pending = b""
        path.unlink(missing_ok=True)
        os.mkfifo(path)
        self.descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)

    def claim(self) -> None:
        """Call it in the child that is about to become strace."""
        if self._hold:
            fcntl.fcntl(self.descriptor, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(self.descriptor, fcntl.F_SETSIG, signal.SIGSTOP)
            fcntl.fcntl(self.descriptor, fcntl.F_SETFL, os.O_NONBLOCK | os.O_ASYNC)

    def pass_lines(self, take: Callable[[str], None]) -> None:
        tracer = fcntl.fcntl(self.descriptor, fcntl.F_GETOWN)
        if tracer and _is_running(tracer):
            # The text arrives a moment before the stop, which an early SIGCONT would not undo.
            time.sleep(_STOPPING_SECONDS)
            return
        with suppress(BlockingIOError):
            *lines, self._pending = (self._pending + os.read(self.descriptor, 1 << 16)).split(b"\n")
            for line in lines:
                take(line.decode(errors="replace"))
        if tracer:
            with suppress(ProcessLookupError):
                os.kill(tracer, signal.SIGCONT)


def _is_running(child: int) -> bool:
    try:
        return not os.waitid(os.P_PID, child, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
