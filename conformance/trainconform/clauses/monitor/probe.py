"""Wraps a monitor, and records its handler's calls."""

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainconform.backend import MonitorPart
from trainconform.harness.expect import brief, expect, require
from trainconform.harness.verdict import Timeout
from trainconform.harness.waiting import wait_until

_SHORT_PERIOD = 0.05
"""In seconds. A framework may round it up."""


@dataclass(frozen=True)
class HandlerCall:
    time: float
    given: Any
    """The object that the handler got, not a copy."""
    values: dict[str, Any]
    """A copy of its values at that moment."""


class MonitorProbe:
    def __init__(
        self,
        part: MonitorPart,
        variables: Mapping[str, str | None],
        period: float = _SHORT_PERIOD,
        in_handler: Callable[["MonitorProbe"], None] | None = None,
    ) -> None:
        self.calls: list[HandlerCall] = []
        self._in_handler = in_handler
        self._older_threads = set(threading.enumerate())
        self.monitor = part.watch(variables, period, self._handle)
        require(
            all(callable(getattr(self.monitor, method, None)) for method in ("start", "stop")),
            f"watch() must return an object with start() and stop(); found {brief(self.monitor)}",
        )

    def _handle(self, given: Any) -> None:
        items = given.items() if isinstance(given, Mapping) else ()
        values = {key: value if value is None else np.array(value) for key, value in items}
        self.calls.append(HandlerCall(time.monotonic(), given, values))
        if self._in_handler is not None:
            self._in_handler(self)

    def expect_more_calls(self, times: int) -> None:
        self.expect_calls(len(self.calls) + times)

    def expect_calls(self, total: int) -> None:
        for count in range(total):
            came = wait_until(lambda: len(self.calls) > count)  # noqa: B023
            expect(came, "calls of the handler", "they go on", f"they end after {count}")

    def start_as_control(self) -> "MonitorProbe":
        """Starts the monitor and waits for the first call, without which nothing can be judged."""
        self.monitor.start()
        if not wait_until(lambda: self.calls):
            raise Timeout("the handler was never called (outside the operation under test)")
        given = self.calls[0].given
        require(isinstance(given, Mapping), f"the handler must get a mapping; found {brief(given)}")
        return self

    def threads(self) -> list[threading.Thread]:
        """The running Python threads that started after this probe was created."""
        newer = set(threading.enumerate()) - self._older_threads
        # Python keeps a dummy thread forever for each native thread that has called into it.
        return [thread for thread in newer if type(thread).__name__ != "_DummyThread"]


def simple_probe(part: MonitorPart, period: float = _SHORT_PERIOD, **options: Any) -> MonitorProbe:
    part.set("weight", np.ones(3, np.float32))
    return MonitorProbe(part, {"weight": "weight"}, period, **options)
