"""A scope maps names to values, and lets another thread take a consistent copy of several of them.

Values enter by copy (`Scope.update`, `ScopeTensor.set`) or through a `Publication`, which puts a trainer's
live tensors in the scope without copying them. Only the trainer knows when those are between two steps, so a
`Subscription` requests its copies, and the trainer makes them at the end of its next step.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from trainref.arguments import check_name
from trainref.device import Array, Place, is_gpu_array
from trainref.device.transfer import start_host_copy
from trainref.tensor import Tensor

Copies = dict[str, np.ndarray | None]


def _start_copies(values: Mapping[str, Any]) -> Callable[[], Copies]:
    """Copy the values as they are now. The result gives the copies on the host."""
    unset: Copies = dict.fromkeys(values)
    names = [name for name, value in values.items() if value is not None]
    on_host = start_host_copy([_as_array(values[name]) for name in names])
    return lambda: unset | dict(zip(names, on_host(), strict=True))


def _as_array(value: Any) -> Array:
    if isinstance(value, Tensor):
        return value.array
    return value if is_gpu_array(value) else np.asarray(value)


class Scope:
    """Values by name. Every method may be called from any thread."""

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}  # None stands for a variable that was never set
        self._lock = threading.RLock()
        self._copied = threading.Condition(self._lock)
        self._subscriptions: list[Subscription] = []
        self._publication: Publication | None = None
        self._set_by_user: dict[str, Any] = {}

    def var(self, name: str) -> ScopeVariable:
        """The variable of this name, made if there is none."""
        check_name("a variable's name", name)
        with self._lock:
            self._values.setdefault(name, None)
        return ScopeVariable(self, name)

    def find_var(self, name: str) -> ScopeVariable | None:
        """The variable of this name, or None."""
        return ScopeVariable(self, name) if name in self._values else None

    def update(self, values: Mapping[str, Any]) -> None:
        """Set several variables to copies of `values`. A monitor sees all of the change or none of it."""
        for name, value in values.items():
            check_name("a variable's name", name)
            if value is None:
                raise TypeError(f"variable {name!r} must be set to an array or a number, found None")
        copies = _start_copies(values)()
        with self._lock:
            self._values.update(copies)
            self._set_by_user.update(copies)

    def _start_copies(self, names: Iterable[str]) -> Callable[[], Copies]:
        with self._lock:
            return _start_copies({name: self._values.get(name) for name in names})


_global_scope = Scope()


def global_scope() -> Scope:
    """The scope of an executor's run that names none."""
    return _global_scope


class ScopeVariable:
    """One name in a scope."""

    def __init__(self, scope: Scope, name: str) -> None:
        self._tensor = ScopeTensor(scope, name)

    def get_tensor(self) -> ScopeTensor:
        return self._tensor


class ScopeTensor:
    """A variable's value: `set` writes a copy, `numpy.array(tensor)` reads one."""

    def __init__(self, scope: Scope, name: str) -> None:
        self._scope = scope
        self._name = name

    def set(self, array: Any, place: Place | None = None) -> None:
        """Store a copy of `array`. Whatever `place` is, the scope keeps its own copies on the host."""
        if place is not None and not isinstance(place, Place):
            raise ValueError(f"expected a place such as CPUPlace(), found {place!r}")
        self._scope.update({self._name: array})

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a scope hands out copies only")
        value = self._scope._start_copies([self._name])()[self._name]
        if value is None:
            raise ValueError(f"variable {self._name!r} has no value yet")
        return value if dtype is None else value.astype(dtype, copy=False)


class Publication:
    """Live values in a scope. Subscriptions copy them only while their owner is inside `publish`."""

    def __init__(self, scope: Scope, values: Mapping[str, Any], copy_at_once: bool = True) -> None:
        self._scope = scope
        with scope._lock:
            if scope._publication is not None:
                raise RuntimeError("another running trainer or executor publishes to this scope")
            scope._publication = self
            for subscription in scope._subscriptions:
                subscription.wanted |= copy_at_once
            self.publish(values)

    def publish(self, values: Mapping[str, Any]) -> None:
        """Put `values` in the scope uncopied, and make the copies that subscriptions are waiting for."""
        scope = self._scope
        with scope._lock:
            scope._values.update(values)
            for subscription in scope._subscriptions:
                if subscription.wanted:
                    subscription.take_copies()

    def close(self, values: Mapping[str, Any]) -> None:
        """End the publication and leave `values` in the scope. A value of None unsets its variable."""
        with self._scope._lock:
            self._scope._publication = None
            self.publish(values)


class Subscription:
    """The names that one reader fetches repeatedly."""

    def __init__(self, scope: Scope, names: Iterable[str]) -> None:
        self._scope = scope
        self._names = tuple(names)
        self._latest: Callable[[], Copies] | None = None
        self.wanted = False
        self.closed = threading.Event()
        with scope._lock:
            scope._subscriptions.append(self)

    def take_copies(self) -> None:
        self._latest = self._scope._start_copies(self._names)
        self.wanted = False
        self._scope._copied.notify_all()

    def fetch(self, timeout: float) -> Copies | None:
        """Return the values as of one moment. The caller must not change them.

        If the publisher takes over `timeout` seconds to end its step, return the previous copies, or None if
        there are none.
        """
        with self._scope._lock:
            if self._scope._publication is None:
                self.take_copies()
            else:
                self.wanted = True
                self._scope._copied.wait_for(lambda: not self.wanted or self.closed.is_set(), timeout)
            latest = self._latest
        # Outside the lock, so that the publisher does not wait for a GPU's values to arrive.
        return None if latest is None else latest()

    def close(self) -> None:
        """Leave the scope and wake a `fetch` that is waiting. Closing twice is harmless."""
        with self._scope._lock:
            if not self.closed.is_set():
                self.closed.set()
                self._scope._subscriptions.remove(self)
                self._scope._copied.notify_all()
