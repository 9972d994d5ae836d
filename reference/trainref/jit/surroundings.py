"""What captured Python can read besides its arguments, so that a change to it leads to a new capture."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from trainref.nn import Layer

# The attribute in which an object keeps the captures of its decorated methods.
STATIC_METHODS = "_static_methods"


def watcher_of(function: Callable[..., Any]) -> Callable[[], dict[str, Any]]:
    """Return a reader of the function's own globals and closure, and of its object's attributes.

    A layer's attributes are left out: layers are watched wherever they take part.
    """
    owner, plain = (
        getattr(function, "__self__", None),
        inspect.unwrap(getattr(function, "__func__", function)),
    )
    attributes = {} if isinstance(owner, Layer | type) else getattr(owner, "__dict__", {})
    code, module = getattr(plain, "__code__", None), getattr(plain, "__globals__", {})
    cells = [] if code is None else list(zip(code.co_freevars, plain.__closure__ or (), strict=True))
    names = (
        []
        if code is None
        else [name for name in code.co_names if name in module and not inspect.ismodule(module[name])]
    )

    def read() -> dict[str, Any]:
        values = {name: module.get(name) for name in names}
        for name, cell in cells:
            with suppress(ValueError):  # not assigned yet
                values[name] = cell.cell_contents
        if attributes:
            values.update(
                {f"self.{name}": value for name, value in attributes.items() if name != STATIC_METHODS}
            )
        return values

    return read


def changed_names(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [
        name
        for name in {**before, **now}
        if name != STATIC_METHODS
        and not (name in before and name in now and _is_same(before[name], now[name]))
    ]


def _is_same(first: object, second: object) -> bool:
    return first is second or (
        type(first) is type(second) and isinstance(first, int | float | str) and first == second
    )
