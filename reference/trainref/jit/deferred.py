"""Decides whether a capture's deferred calls, such as `backward()` and `step()`, would act as in eager mode.

They are not made during the capture, but by each run of the program. So the captured Python must not read
what they change, and must not change anything between them. What the user's own code in such a call would
change is unknown, so there must be none.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from trainref.jit.tracing.external_objects import is_constant
from trainref.jit.tracing.guard_builder import GuardBuilder
from trainref.jit.tracing.guards import Guard
from trainref.nn import ClipGradByGlobalNorm
from trainref.optimizer import Optimizer
from trainref.optimizer.lr import LambdaDecay, LinearWarmup, LRScheduler
from trainref.optimizer.optimizer import OWN_STEP
from trainref.static.program import PY_LAYER, Program
from trainref.tensor import Tensor
from trainref.tensor.capturing import Changes, NeedsEagerError


class DeferredCalls:
    def __init__(self, builder: GuardBuilder, program: Program) -> None:
        self._builder, self._program = builder, program
        self._backward_passes = 0
        # What the code can change, as it was at the first call.
        self._at_first_call: dict[Any, Guard] | None = None

    def add(self, function: Callable[..., Any], arguments: tuple[Any, ...], changes: Changes) -> None:
        for each in arguments:
            if not (isinstance(each, Tensor) or is_constant(each) or self._builder.is_external(each)):
                raise NeedsEagerError(
                    f"{function.__name__}() on a {type(each).__name__} that the code has made"
                )
        for name in self._users_code_in(function, arguments):
            raise NeedsEagerError(f"a {function.__name__}() that runs {name}")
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

    def _users_code_in(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Iterator[str]:
        if function.__name__ in ("backward", "minimize"):
            layers = [step.attributes["layer"] for step in self._program.steps if step.operator == PY_LAYER]
            yield from (f"{layer.__name__}.backward()" for layer in layers)
        if function.__name__ not in ("step", "minimize"):
            return
        for each in arguments:
            if isinstance(each, Optimizer):
                if function is not OWN_STEP and type(each).step is not Optimizer.step:
                    yield f"{type(each).__name__}.step()"
                clips = {type(group.options["grad_clip"]) for group in each._groups}
                if clips - {type(None), ClipGradByGlobalNorm}:
                    yield "a custom grad_clip"
            while isinstance(each, LRScheduler):
                if isinstance(each, LambdaDecay) or type(each).get_lr.__module__ != LRScheduler.__module__:
                    yield f"{type(each).__name__}.get_lr()"
                each = each.learning_rate if isinstance(each, LinearWarmup) else None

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
