"""Chooses how a framework's Python threads are scheduled, so that a race always goes one way.

These are schedules that a busy machine may produce by itself. They work through profile hooks, so
they reach only threads that start afterwards.
"""

import sys
import threading
import time
from types import FrameType

from trainconform.harness import link
from trainconform.harness.waiting import TICK, Countdown, wait_until

_STALL_SECONDS = 3.0


def share_locks_fairly() -> None:
    """Pause after each lock release, so that a thread that waits for the lock gets it."""

    def pause(frame: FrameType, event: str, function: object) -> None:
        if event == "c_return" and getattr(function, "__name__", "") in ("release", "__exit__"):
            time.sleep(0.002)

    threading.setprofile(pause)


def interleave_finely() -> None:
    """Let the main thread run after each native call that another thread makes."""

    def pause(frame: FrameType, event: str, function: object) -> None:
        if event == "c_return":
            time.sleep(0.0005)

    sys.setswitchinterval(0.0002)
    threading.setprofile(pause)


class ThreadHold:
    """Stops other threads between `begin` and `end`.

    If training stalls meanwhile, it needs one of them, and the one held longest is let go.
    """

    def __init__(self) -> None:
        self._trainer: int | None = None
        self._ended = threading.Event()
        self._held: list[int] = []
        self._stall = Countdown(_STALL_SECONDS)
        threading.setprofile(self._hold)

    def begin(self) -> None:
        self._trainer = threading.get_ident()

    def progress(self) -> None:
        self._stall = Countdown(_STALL_SECONDS)

    def caught_one(self) -> bool:
        """Whether a thread is held. On a loaded machine it may need a moment to get there."""
        return wait_until(lambda: self._held, _STALL_SECONDS)

    def end(self) -> None:
        self._ended.set()

    def _hold(self, frame: FrameType, event: str, argument: object) -> None:
        this = threading.get_ident()
        if self._trainer in (None, this):
            return
        sys.setprofile(None)
        self._held.append(this)
        while not self._ended.wait(TICK):
            link.send(link.Kind.HEARTBEAT)  # this delay is ours, and must not count as the framework's hang
            if self._held[0] == this and self._stall.expired():
                self.progress()
                break
        self._held.remove(this)
