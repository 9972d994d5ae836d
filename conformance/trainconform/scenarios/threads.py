"""Chooses how a framework's Python threads are scheduled, so that a race always goes one way.

These are schedules that a busy machine may produce by itself. They work through profile hooks, so
they reach only threads that start afterwards.
"""

import mmap
import os
import sys
import threading
import time
from types import FrameType

from trainconform.harness import link
from trainconform.harness.waiting import TICK, Deadline, wait_until

_STALL_SECONDS = 3.0
# Bytes of the memory that a hold shares with its forks.
_ENDED, _PROGRESS, _FORK_HELD = range(3)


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
    """Stops other threads between `begin` and `end`, and processes that are forked then.

    If training stalls meanwhile, it needs one of them, and the one held longest is let go.
    """

    def __init__(self) -> None:
        self._trainer: int | None = None
        self._ended = threading.Event()
        self._held: list[int] = []
        self._stall = Deadline(_STALL_SECONDS)
        self._shared = mmap.mmap(-1, 3)
        threading.setprofile(self._hold)
        os.register_at_fork(after_in_child=self._hold_fork)

    def begin(self) -> None:
        self._trainer = threading.get_ident()

    def progress(self) -> None:
        self._shared[_PROGRESS] = (self._shared[_PROGRESS] + 1) % 256
        self._stall = Deadline(_STALL_SECONDS)

    def caught_one(self) -> bool:
        """Whether a thread or a fork is held. On a loaded machine it may need a moment to get there."""
        return wait_until(lambda: self._held or self._shared[_FORK_HELD], _STALL_SECONDS)

    def end(self) -> None:
        self._ended.set()
        self._shared[_ENDED] = 1

    def _hold_fork(self) -> None:
        if self._trainer is None or self._shared[_ENDED]:
            return
        self._trainer = None  # nothing that the fork starts is held again
        self._shared[_FORK_HELD] = 1
        seen = self._shared[_PROGRESS]
        self._stall = Deadline(_STALL_SECONDS)
        while not (self._shared[_ENDED] or self._stall.expired()):
            time.sleep(TICK)
            if seen != self._shared[_PROGRESS]:
                seen, self._stall = self._shared[_PROGRESS], Deadline(_STALL_SECONDS)
        self._shared[_FORK_HELD] = 0

    def _hold(self, frame: FrameType, event: str, argument: object) -> None:
        this = threading.get_ident()
        if self._trainer in (None, this):
            return
        sys.setprofile(None)
        self._held.append(this)
        while not self._ended.wait(TICK):
            # This delay is ours, and must not count as the framework's hang.
            link.send(link.MessageKind.HEARTBEAT)
            if self._held[0] == this and self._stall.expired():
                self.progress()
                break
        self._held.remove(this)
