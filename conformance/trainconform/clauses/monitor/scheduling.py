"""Forces a schedule on a framework's Python threads, so that a race always goes the same way.

A busy machine may produce these schedules by itself. They use profile hooks, which affect only threads that
start afterwards.
"""

import sys
import threading
import time
from types import FrameType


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
