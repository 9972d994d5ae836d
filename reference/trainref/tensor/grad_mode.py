"""Whether a thread records gradients."""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar

from trainref.tensor.core import GradientReducer

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Scaler(Protocol):
    """What the backward pass and the optimizers ask of `amp.GradScaler`."""

    def get_scale(self) -> float: ...
    def _allows_step(self, optimizer: Any, reducers: list[GradientReducer]) -> bool: ...


class _GradMode(threading.local):
    def __init__(self) -> None:
        self.no_grad_depth = 0
        # Reducers that the next backward pass calls even if it has no gradient for them.
        self.expected_reducers: set[GradientReducer] = set()
        # The scaler that an updater has put in charge of this iteration.
        self.scaler: Scaler | None = None
        # Whether a script has scaled a loss itself, and has yet to update its scaler.
        self.has_scaled_loss = False


mode = _GradMode()


class no_grad:  # noqa: N801 - Paddle's name
    """Record no gradients in this thread, inside a `with` block or a function decorated `@no_grad()`."""

    def __enter__(self) -> None:
        mode.no_grad_depth += 1

    def __exit__(self, *exception: object) -> None:
        mode.no_grad_depth -= 1

    def __call__(self, function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
            raise TypeError("no_grad cannot decorate a generator or coroutine; use `with no_grad():` in it")

        @functools.wraps(function)
        def without_gradients(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            with self:
                return function(*args, **kwargs)

        return without_gradients


def is_grad_enabled() -> bool:
    """Say whether this thread records gradients."""
    return not mode.no_grad_depth
