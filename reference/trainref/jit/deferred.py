"""Decides whether a capture's deferred calls, such as `backward()` and `step()`, would act as in eager mode.

They are not made during the capture, but by each run of the program. So the captured Python must not read
what they change, and must not change anything between them.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from trainref.jit.tracing.external_objects import is_constant
from trainref.jit.tracing.guard_builder import GuardBuilder
from trainref.jit.tracing.guards import Guard
from trainref.tensor import Tensor
from trainref.tensor.capturing import Changes, NeedsEagerError


class DeferredCalls:
    def __init__(self, builder: GuardBuilder) -> None:
        self._builder = builder
        self._backward_passes = 0
        # What the code can change, as it was at the first call.
        self._at_first_call: dict[Any, Guard] | None = None

    def add(self, function: Callable[..., Any], arguments: tuple[Any, ...], changes: Changes) -> None:
        for each in arguments:
            if not (isinstance(each, Tensor) or is_constant(each) or self._builder.is_external(each)):
                raise NeedsEagerError(
                    f"{function.__name__}() on a {type(each).__name__} that the code has made"
                )
        # A run of operators is one node of the backward graph, which the first pass would free.
        self._backward_passes += function.__name__ in ("backward", "minimize")
        if self._backward_passes > 1:
            raise NeedsEagerError("a second backward() or minimize()")
        if self._at_first_call is None:
            guards = self._builder.guards.items()
            self._at_first_call = {
                key: replace(each, value=each.read()) for key, each in guards if each.restore
            }
        self.check()
        self._builder.stale.update(changes)

    def check(self) -> None:
        if self._at_first_call is None:
            return
        if self._builder.stale_reads:
            raise NeedsEagerError(f"a use of {self._builder.stale_reads[0]} after the call that changes it")
        if self._builder.set_flags:
            raise NeedsEagerError("a change of stop_gradient")
        for key, guard in self._builder.guards.items():
            if guard.restore is not None and not self._at_first_call.get(key, guard).holds():
                raise NeedsEagerError(f"a change of {guard.name} after backward(), step() or the like")
