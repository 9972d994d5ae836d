"""Wraps a framework's functions so that they tell the watcher. They behave as before."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from .watcher import Watcher


class Hooks:
    def __init__(self, watcher: Watcher, is_traced: Callable[[], bool], run: Callable[..., Any]) -> None:
        """While a compiler traces the job, a wrapper does nothing. `run` calls a method of the watcher."""
        self._watcher, self._is_traced, self._run = watcher, is_traced, run

    def constructor(self, kind: Any) -> None:
        original, watcher, is_traced, run = kind.__init__, self._watcher, self._is_traced, self._run

        @functools.wraps(original)
        def wrapper(self: Any, /, *arguments: Any, **keywords: Any) -> None:
            if not is_traced():
                run(watcher.register, self)
            original(self, *arguments, **keywords)

        kind.__init__ = wrapper

    def before(self, owner: Any, name: str, method: Callable[[], None]) -> None:
        original, is_traced, run = getattr(owner, name), self._is_traced, self._run

        @functools.wraps(original)
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            if not is_traced():
                run(method)
            return original(*arguments, **keywords)

        setattr(owner, name, wrapper)

    def module_call(self, kind: Any) -> None:
        original, watcher, is_traced, run = kind.__call__, self._watcher, self._is_traced, self._run

        @functools.wraps(original)
        def wrapper(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
            if is_traced() or not watcher.follows():
                return original(self, *arguments, **keywords)
            reached = run(watcher.before_call, self, (*arguments, *keywords.values()))
            if reached is None:
                return original(self, *arguments, **keywords)
            watcher.is_busy = True
            try:
                output = original(self, *arguments, **keywords)
            finally:
                watcher.is_busy = False
            run(watcher.after_call, self, output, reached)
            return output

        kind.__call__ = wrapper

    def backward(self, owner: Any) -> None:
        watcher = self._watcher
        self._around(owner, "backward", watcher.before_backward, watcher.after_backward)

    def loader(self, owner: Any, name: str, phase: str) -> None:
        watcher = self._watcher
        self._around(owner, name, watcher.note_draws, functools.partial(watcher.note_draws, phase))

    def _around(self, owner: Any, name: str, before: Callable[[], None], after: Callable[[], None]) -> None:
        original, watcher, is_traced, run = getattr(owner, name), self._watcher, self._is_traced, self._run

        @functools.wraps(original)
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            if is_traced() or not watcher.follows():
                return original(*arguments, **keywords)
            run(before)
            watcher.is_busy = True
            try:
                return original(*arguments, **keywords)
            finally:
                watcher.is_busy = False
                run(after)

        setattr(owner, name, wrapper)
