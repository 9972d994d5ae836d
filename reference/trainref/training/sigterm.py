"""Turns SIGTERM into a flag, which the training loop reads between two steps."""

from __future__ import annotations

import os
import signal
import threading
from types import FrameType
from typing import Any, Self

EXIT_STATUS = 128 + signal.SIGTERM


class SigtermFlag:
    """Inside the `with` block SIGTERM only sets `is_set`.

    Nothing is installed outside the main thread, where Python allows no handler, or where SIGTERM is
    ignored or belongs to native code, whose handler could not be put back.
    """

    def __init__(self) -> None:
        self.is_set = False
        self._owner = os.getpid()
        self._previous: Any = None

    def __enter__(self) -> Self:
        in_main_thread = threading.current_thread() is threading.main_thread()
        if in_main_thread and signal.getsignal(signal.SIGTERM) not in (None, signal.SIG_IGN):
            self._previous = signal.signal(signal.SIGTERM, self._handle)
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._previous is not None:
            signal.signal(signal.SIGTERM, self._previous)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() == self._owner:
            self.is_set = True
            return
        # A process forked during training inherits this handler, but no loop there reads the flag.
        signal.signal(number, self._previous)
        signal.raise_signal(number)
