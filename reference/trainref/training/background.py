"""Runs one call in a thread, and keeps its error for the thread that waits.

It waits on a bare lock. Ctrl-C can break the Condition inside a Future, and make `Thread.join` return early.
"""

import threading
from collections.abc import Callable


class BackgroundCall:
    def __init__(self, function: Callable[[], object]) -> None:
        self._error: BaseException | None = None
        self._running = threading.Lock()
        self._running.acquire()
        threading.Thread(target=self._run, args=[function], name="trainref-snapshot").start()

    def is_done(self) -> bool:
        return not self._running.locked()

    def wait(self) -> BaseException | None:
        """Wait for the call to end, and return what it raised."""
        with self._running:
            return self._error

    def _run(self, function: Callable[[], object]) -> None:
        try:
            function()
        except BaseException as error:
            self._error = error
        finally:
            self._running.release()
