"""Guards check at each call that the Python values a program was captured with are unchanged."""

import math
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import compress
from operator import call, is_, is_not
from typing import Any

import numpy as np

from trainref.device import is_gpu_array, to_host

# What a guard reads where there is no such attribute or item.
ABSENT: Any = object()

_CONTAINERS = (list, dict, set, deque)
_SCALARS = (int, str, bytes, complex, range, np.dtype)


@dataclass(slots=True, eq=False)
class Guard:
    name: str
    read: Callable[[], Any]
    value: Any
    # Whether `read` makes a new object each time, so that only `==` can tell.
    by_equality: bool = False
    # Only for what the captured code may have changed.
    restore: Callable[[Any], object] | None = None
    # Whether it is a layer's attribute, a global or a closure's variable that the code assigns to.
    is_variable: bool = False

    def holds(self) -> bool:
        try:
            found = self.read()
        except (AttributeError, LookupError, TypeError, ValueError):
            return False
        return bool(found == self.value) if self.by_equality else is_same(found, self.value)


class Guards:
    """They are checked in loops that run in C, since a small model's whole step takes microseconds."""

    def __init__(self, guards: Iterable[Guard]) -> None:
        guards = self._all = list(guards)
        self._by_identity = [guard for guard in guards if not guard.by_equality]
        self._reads = [guard.read for guard in self._by_identity]
        self._values = [guard.value for guard in self._by_identity]
        self._equal_reads = [guard.read for guard in guards if guard.by_equality]
        self._equal_values = [guard.value for guard in guards if guard.by_equality]

    def hold(self) -> bool:
        try:
            for guard in compress(self._by_identity, map(is_not, map(call, self._reads), self._values)):
                if not guard.holds():
                    return False
            return [*map(call, self._equal_reads)] == self._equal_values
        except (AttributeError, LookupError, TypeError, ValueError):
            return False

    def first_changed(self) -> str | None:
        return next((guard.name for guard in self._all if not guard.holds()), None)


def is_same(first: Any, second: Any) -> bool:
    """Whether no code could tell them apart, but by `is`."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, float):
        return bool(first == second) and math.copysign(1, first) == math.copysign(1, second)
    if isinstance(first, np.generic):
        return bool(first.dtype == second.dtype and first.tobytes() == second.tobytes())
    if type(first) is tuple:
        return len(first) == len(second) and all(map(is_same, first, second))
    return isinstance(first, _SCALARS) and bool(first == second)


class Contents:
    """A container's items at one moment. A dict has its keys, and then its values."""

    __slots__ = ("items", "kind")

    def __init__(self, container: Any) -> None:
        self.kind = type(container) if type(container) in _CONTAINERS else _built_in_base(container)
        # By the methods of the built-in type, which a subclass's could differ from.
        if self.kind is dict:
            kind: Any = OrderedDict if isinstance(container, OrderedDict) else dict
            self.items = [*kind.keys(container), *kind.values(container)]
        else:
            self.items = [*self.kind.__iter__(container)]

    def __eq__(self, other: Any) -> bool:
        mine, theirs = self.items, other.items
        return len(mine) == len(theirs) and (all(map(is_, mine, theirs)) or all(map(is_same, mine, theirs)))

    def pairs(self) -> dict[Any, Any]:
        half = len(self.items) // 2
        return dict(zip(self.items[:half], self.items[half:], strict=True))

    def put_in(self, container: Any) -> None:
        container.clear()
        if isinstance(container, dict):
            for key, value in self.pairs().items():
                container[key] = value
        elif isinstance(container, set):
            container.update(self.items)
        else:
            container.extend(self.items)


def _built_in_base(container: Any) -> Any:
    return next((kind for kind in _CONTAINERS if isinstance(container, kind)), type(container))


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_gpu_array(value)


def bits_of(array: Any, key: Any = ...) -> tuple[Any, ...]:
    part = array[key]
    host = np.asarray(to_host(part) if is_gpu_array(part) else part)
    return host.dtype, host.shape, host.tobytes()


def put_bits(array: Any, bits: tuple[Any, ...]) -> None:
    dtype, shape, content = bits
    if isinstance(array, np.ndarray) and array.shape == shape and not dtype.hasobject:
        array[...] = np.frombuffer(content, dtype).reshape(shape)
