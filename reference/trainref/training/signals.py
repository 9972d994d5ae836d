"""Turns SIGTERM and the first Ctrl-C into a request to stop, which the loop reads between two steps."""

import os
import signal
import threading
from contextlib import suppress
from types import FrameType
from typing import Any, Self

from trainref.distributed.signals import request_stop


class StopSignals:
    """Inside the `with` block these signals only set `received`. A second Ctrl-C raises KeyboardInterrupt.

    Nothing is installed outside the main thread, where Python allows no handler. Neither is SIGTERM taken
    where it is ignored or belongs to native code, whose handler could not be put back, nor Ctrl-C from a
    program that has its own use for it.
    """

    def __init__(self) -> None:
        self.received = 0  # SIGTERM's number, else SIGINT's, else 0
        self._has_interrupt = False
        self._owner = os.getpid()
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            if signal.getsignal(signal.SIGTERM) not in (None, signal.SIG_IGN):
                self._previous[signal.SIGTERM] = signal.signal(signal.SIGTERM, self._handle)
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                self._previous[signal.SIGINT] = signal.signal(signal.SIGINT, self._handle)
        return self

    def __exit__(self, *exc_info: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        request_stop(False)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._owner:
            # A process forked during training inherits this handler, but no loop there reads the request.
            signal.signal(number, self._previous[number])
            signal.raise_signal(number)
            return
        self.received = max(self.received, number)
        request_stop()
        if number == signal.SIGINT:
            if self._has_interrupt:
                raise KeyboardInterrupt
            self._has_interrupt = True
            with suppress(OSError):  # not `print`, which the signal may have interrupted
                os.write(2, b"Stopping after this step. Press Ctrl-C again to stop at once.\n")


def exception_for(number: int) -> BaseException:
    """The exception that ends a program as this signal would have."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
