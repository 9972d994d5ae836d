"""Waits until other processes can make no more progress, whether they sleep or spin."""

import os
import time
from collections.abc import Iterable
from pathlib import Path

import psutil

from trainconform.faults import state
from trainconform.harness.waiting import TICK, wait_until

_IDLE_SECONDS = 0.3


class _IdleClock:
    """Counts the time that a process ran or slept, but not the time that it waited for a core or the disk."""

    def __init__(self, pid: int) -> None:
        self._process = psutil.Process(pid)
        self._clock, self._cpu = time.monotonic(), self._cpu_seconds()
        self.seconds = 0.0

    def _cpu_seconds(self) -> float:
        return float(sum(self._process.cpu_times()[:2]))

    def advance(self) -> float:
        try:
            clock, cpu = time.monotonic(), self._cpu_seconds()
            sleeps = self._process.status() in (psutil.STATUS_SLEEPING, psutil.STATUS_ZOMBIE)
        except psutil.NoSuchProcess:
            return _IDLE_SECONDS
        self.seconds += min(clock - self._clock, TICK) if sleeps else cpu - self._cpu
        self._clock, self._cpu = clock, cpu
        return self.seconds


def wait_until_idle(pids: Iterable[int], folder: Path) -> state.FolderState:
    """Returns the folder's state once every other process has left it unchanged for `_IDLE_SECONDS`."""
    others = [_IdleClock(pid) for pid in pids if pid != os.getpid()]
    latest = state.take(folder)

    def is_idle() -> bool:
        nonlocal latest
        least = min(other.advance() for other in others)
        earlier, latest = latest, state.take(folder)
        if latest == earlier:
            return least >= _IDLE_SECONDS
        for other in others:
            other.seconds = 0.0
        return False

    wait_until(is_idle)
    return latest
