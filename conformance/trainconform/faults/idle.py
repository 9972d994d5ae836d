"""Waits until other processes can make no more progress, whether they sleep or spin."""

import os
from collections.abc import Iterable
from pathlib import Path

from trainconform.faults import state
from trainconform.harness.idle import IdleClock
from trainconform.harness.waiting import wait_until

_IDLE_SECONDS = 0.3


def wait_until_idle(pids: Iterable[int], folder: Path) -> state.FolderState:
    """Returns the folder's state once every other process has left it unchanged for `_IDLE_SECONDS`."""
    others = [IdleClock(pid) for pid in pids if pid != os.getpid()]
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
