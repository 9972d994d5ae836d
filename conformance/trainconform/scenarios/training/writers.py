"""Pauses a job's background writers, so that training overtakes a save.

Threads are paused through a profile hook, which affects only those that start afterwards, or through an
audit hook, which sees only Python's own renames.
"""

import mmap
import os
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

from trainconform.backend import Plan
from trainconform.faults import state
from trainconform.harness import link
from trainconform.harness.waiting import TICK, Deadline, wait_until
from trainconform.scenarios.training.step_faults import StepFault, report

_STALL_SECONDS = 3.0
# Offsets of the flags in the memory that is shared with forks.
_ENDED, _PROGRESS, _FORK_BLOCKED = range(3)


class WriterGate:
    """Blocks other threads, and newly forked processes, between `begin` and `end`.

    With `at_rename` they run until they are about to rename a file, which is when a save is nearly done.
    If training stalls meanwhile, it must be waiting for one of them, so the longest blocked is released.
    """

    def __init__(self, at_rename: bool = False) -> None:
        self._training_thread: int | None = None
        self._ended = threading.Event()
        self._blocked: list[int] = []
        self._stall = Deadline(_STALL_SECONDS)
        self._shared = mmap.mmap(-1, 3)
        self._pid, self._admits = os.getpid(), False
        if at_rename:
            sys.addaudithook(self._see_audit_event)
        else:
            threading.setprofile(self._see_call)
            os.register_at_fork(after_in_child=self._block_fork)

    def begin(self) -> None:
        self._training_thread = threading.get_ident()

    def progress(self) -> None:
        self._shared[_PROGRESS] = (self._shared[_PROGRESS] + 1) % 256
        self._stall = Deadline(_STALL_SECONDS)

    @property
    def is_blocking(self) -> bool:
        return bool(self._blocked or self._shared[_FORK_BLOCKED])

    def has_blocked_one(self) -> bool:
        """Whether a thread or a fork is blocked. On a loaded machine it may take a moment to get there."""
        return wait_until(lambda: self.is_blocking, _STALL_SECONDS)

    def admit_others(self) -> None:
        """Only those that are blocked now stay so."""
        self._admits = True

    def end(self) -> None:
        self._ended.set()
        self._shared[_ENDED] = 1

    def _block_fork(self) -> None:
        if self._training_thread is None or self._admits or self._shared[_ENDED]:
            return
        self._training_thread = None  # nothing that the fork starts is blocked again
        self._shared[_FORK_BLOCKED] = 1
        seen = self._shared[_PROGRESS]
        self._stall = Deadline(_STALL_SECONDS)
        while not (self._shared[_ENDED] or self._stall.expired()):
            time.sleep(TICK)
            if seen != self._shared[_PROGRESS]:
                seen, self._stall = self._shared[_PROGRESS], Deadline(_STALL_SECONDS)
        self._shared[_FORK_BLOCKED] = 0

    def _see_call(self, frame: FrameType, event: str, argument: object) -> None:
        if self._training_thread not in (None, threading.get_ident()):
            sys.setprofile(None)
            self._block_thread()

    def _see_audit_event(self, event: str, arguments: object) -> None:
        if event != "os.rename":
            return
        if os.getpid() != self._pid:
            self._block_fork()
        elif self._training_thread not in (None, threading.get_ident()):
            self._block_thread()

    def _block_thread(self) -> None:
        if self._admits:
            return
        this = threading.get_ident()
        self._blocked.append(this)
        while not self._ended.wait(TICK):
            # This delay is ours, and must not count as the framework's hang.
            link.send(link.MessageKind.HEARTBEAT)
            if self._blocked[0] == this and self._stall.expired():
                self.progress()
                break
        self._blocked.remove(this)


@dataclass
class PauseWriters(StepFault):
    """Blocks background writers until a step. Reports the folder's state then; None if there were none."""

    until: int

    def prepare(self, plan: Plan) -> None:
        self._gate, self._folder = WriterGate(), Path(plan.directory)

    def begin(self) -> None:
        self._gate.begin()

    def next_step(self, done: int) -> None:
        self._gate.progress()
        if done == self.until:
            report(state.take(self._folder) if self._gate.has_blocked_one() else None)
            self._gate.end()
