"""Waiting that gives the same answer on a loaded machine."""

import time
from collections.abc import Callable

from trainconform.harness import link

TICK = 0.05
# On a GPU, any operation may be the first to need a kernel, and has to wait for its compiler.
DEFAULT_PATIENCE = {"cpu": 20.0, "cuda": 60.0}

patience = DEFAULT_PATIENCE["cpu"]
"""Seconds after which something that should be quick counts as hung. Each child sets it."""


class Countdown:
    """A deadline to poll at least once a `TICK`. Time in which we were not run is not counted."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._spent = 0.0
        self._last = time.monotonic()

    def expired(self) -> bool:
        now = time.monotonic()
        self._spent += min(now - self._last, 2 * TICK)
        self._last = now
        return self._spent >= self.seconds

    def refund(self, seconds: float) -> None:
        self._spent = max(0.0, self._spent - seconds)


def wait_until(condition: Callable[[], object], seconds: float | None = None) -> bool:
    """Whether the condition came true in time, by default within the patience."""
    countdown = Countdown(patience if seconds is None else seconds)
    pause = 0.001
    while not condition():
        if countdown.expired():
            return False
        link.send(link.MessageKind.HEARTBEAT)
        time.sleep(pause)
        pause = min(2 * pause, TICK / 2)
    return True
