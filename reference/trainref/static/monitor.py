"""A thread that hands copies of scope variables to a handler, once a period.

No lock is held while the thread waits or the handler runs, so nothing that a handler does can hang `stop`.
"""

from __future__ import annotations

import logging
import numbers
import threading
import warnings
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from trainref.arguments import check_type
from trainref.static.program import Variable
from trainref.static.scope import Copies, Scope, Subscription
from trainref.static.symbol import Symbol
from trainref.tensor import Parameter, Tensor

logger = logging.getLogger(__name__)


def _checked_period(seconds: Any) -> float:
    is_number = isinstance(seconds, numbers.Real) and not isinstance(seconds, bool)
    if not is_number or not 0 < seconds <= threading.TIMEOUT_MAX:
        raise ValueError(f"period_secs must be a finite number above 0, found {seconds!r}")
    return float(seconds)


class FetchHandler:
    """What to fetch, how often, and what to do with it. Override `handler`.

    `var_dict` maps keys of your choice to Variables, a program's tensors, or names in the scope.
    """

    def __init__(
        self, var_dict: Mapping[str, Variable | Tensor | str | None], period_secs: float = 60
    ) -> None:
        check_type("var_dict", var_dict, Mapping, "a dict of Variables")
        self.var_dict = var_dict
        self.period_secs = _checked_period(period_secs)

    def handler(self, res_dict: dict[str, np.ndarray | None]) -> None:
        """Receive a copy, or None, for each key. By default, print the first element of each array."""
        firsts = [
            f"{key}[0]: {value.flat[0]}"
            for key, value in res_dict.items()
            if value is not None and value.size
        ]
        print(*firsts, flush=True)


class FetchHandlerMonitor:
    """Calls `handler.handler` between `start` and `stop`, or inside a `with` block.

    The first call comes one period after the start, and each later one a period after the last has ended.
    An exception in the handler is logged with its traceback, and the calls go on.
    """

    def __init__(self, scope: Scope, handler: FetchHandler) -> None:
        check_type("scope", scope, Scope)
        check_type("handler", handler, FetchHandler)
        self._scope = scope
        self._handler = handler
        self._switching = threading.Lock()
        self._thread: _MonitorThread | None = None

    def start(self) -> None:
        """Start the thread. A monitor that was stopped may be started again."""
        with self._switching:
            if self._thread is not None and not self._thread.subscription.closed.is_set():
                raise RuntimeError("the monitor is already running")
            thread = _MonitorThread(self._scope, self._handler, after=self._thread)
            thread.start()
            self._thread = thread

    def stop(self) -> None:
        """Wait for a call in progress, and end the thread. No call starts after this returns."""
        with self._switching:
            thread = self._thread
        if thread is None:
            return
        thread.subscription.close()
        caller = threading.current_thread()
        if not (isinstance(caller, _MonitorThread) and caller.handler is self._handler):
            thread.join()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()


class _MonitorThread(threading.Thread):
    """The monitor from one start to the next stop."""

    def __init__(self, scope: Scope, handler: FetchHandler, after: _MonitorThread | None) -> None:
        super().__init__(name="trainref-monitor", daemon=True)
        self.handler = handler
        self._period = _checked_period(handler.period_secs)
        self._names = {key: _name_of(key, variable) for key, variable in handler.var_dict.items()}
        self._warned: set[str] = set()
        self._last_failure = ""
        self._after = after
        self.subscription = Subscription(scope, {name for name in self._names.values() if name is not None})

    def run(self) -> None:
        if self._after is not None:
            self._after.join()  # It may have been stopped from inside a call that is still going on.
            self._after = None
        while not self.subscription.closed.wait(self._period):
            try:
                self._report()
            except BaseException as error:
                # A handler that fails the same way at every call would flood the log.
                if repr(error) != self._last_failure:
                    logger.exception("The fetch handler failed: %r", error)
                self._last_failure = repr(error)

    def _report(self) -> None:
        copies = self.subscription.fetch(timeout=self._period)
        if copies is not None and not self.subscription.closed.is_set():
            self.handler.handler({key: self._value_of(key, copies) for key in self._names})

    def _value_of(self, key: str, copies: Copies) -> np.ndarray | None:
        name = self._names[key]
        if name is None:
            return None
        value = copies[name]
        if value is not None:
            return value.copy()
        if name not in self._warned:
            self._warned.add(name)
            warnings.warn(f"the scope has no value for variable {name!r}, so {key!r} is None", stacklevel=1)
        return None


def _name_of(key: str, variable: object) -> str | None:
    if isinstance(variable, Variable | Symbol | Parameter):
        return variable.name
    if isinstance(variable, str):
        return variable
    warnings.warn(f"var_dict[{key!r}] is {variable!r}, not a Variable, so its value is None", stacklevel=4)
    return None
