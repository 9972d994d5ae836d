"""Deadlines that give the same answer on a loaded machine."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from trainconform.harness import link

TICK = 0.05
# On a GPU, any operation may be the first to need a kernel, and has to wait for its compiler.
DEFAULT_HANG_TIMEOUT = {"cpu": 20.0, "cuda": 60.0}
# As a share of the deadline. Smaller refunds would only put off the verdict on a loop that spins.
_LEAST_REFUND = 0.25

hang_timeout = DEFAULT_HANG_TIMEOUT["cpu"]
"""Seconds after which something that should be quick counts as hung (`--patience`). Each child sets it."""


class Deadline:
    """Poll it at least once a `TICK`. Time in which we or our descendants waited for a core is refunded."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._spent = 0.0
        self._last_poll = time.monotonic()
        self._waits_before: dict[int, float] | None = None

    def expired(self) -> bool:
        now = time.monotonic()
        self._spent += min(now - self._last_poll, 2 * TICK)
        self._last_poll = now
        # Not at the start: listing processes is slow, and most deadlines are dropped at once.
        if self._waits_before is None and self._spent >= min(1.0, self.seconds / 10):
            self._waits_before = run_queue_waits()
        if self._spent >= self.seconds:
            self._refund()
        return self._spent >= self.seconds

    def _refund(self) -> None:
        """On a busy machine, a worker that imports a large framework is slow without being hung."""
        before, waits = self._waits_before or {}, run_queue_waits()
        longest = max((wait - before.get(pid, 0.0) for pid, wait in waits.items()), default=0.0)
        if longest > _LEAST_REFUND * self.seconds:
            self._spent, self._waits_before = max(0.0, self._spent - longest), waits


def run_queue_waits() -> dict[int, float]:
    """The seconds that each of our descendants has been ready to run, and not run (Linux)."""
    waits = {}
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(OSError):
            waits[process.pid] = int(Path(f"/proc/{process.pid}/schedstat").read_text().split()[1]) / 1e9
    return waits


def wait_until(condition: Callable[[], object], seconds: float | None = None) -> bool:
    """Whether the condition came true in time, by default within the hang timeout."""
    deadline = Deadline(hang_timeout if seconds is None else seconds)
    pause = 0.001
    while not condition():
        if deadline.expired():
            return False
        link.send(link.MessageKind.HEARTBEAT)
        time.sleep(pause)
        pause = min(2 * pause, TICK / 2)
    return True
