"""Calls a function on an adapter's part in a fresh child, and turns the child's end into a verdict."""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from trainconform.backend import (
    Backend,
    GraphPart,
    LoaderPart,
    MonitorPart,
    ParallelPart,
    StatePart,
    TensorPart,
    TextPart,
    TrainerPart,
)
from trainconform.backend.gaps import check_not_declared_lacking
from trainconform.backend.part import AdapterError, Part
from trainconform.harness import processes, verdict
from trainconform.harness.child import Job, Reply
from trainconform.harness.client import ForkServerClient
from trainconform.harness.supervisor import Ending
from trainconform.harness.verdict import Crash, Timeout, Violation

P = TypeVar("P", bound=Part)
T = TypeVar("T")
Arguments = ParamSpec("Arguments")

PART_METHODS: dict[type[Part], str] = {
    StatePart: "state",
    TrainerPart: "trainer",
    LoaderPart: "loader",
    MonitorPart: "monitor",
    TensorPart: "tensor",
    GraphPart: "graph",
    TextPart: "text",
    ParallelPart: "parallel",
}


class Remote(Generic[P]):
    """What a clause takes when it needs more than one process. All its children work in `folder`."""

    def __init__(self, client: ForkServerClient, part: type[P], folder: Path) -> None:
        self.client = client
        self.folder = folder
        self._part = part

    def call(
        self,
        function: Callable[Concatenate[P, Arguments], T],
        /,
        *arguments: Arguments.args,
        **no_keywords: Arguments.kwargs,
    ) -> T:
        assert not no_keywords
        value: T = value_of(self.watch(_with_part, function, *arguments))
        return value

    def shared(self, key: object, make: Callable[[], T]) -> T:
        """Caches a successful result of `make` across clauses. An earlier clause's files are gone by now."""
        if key not in self.client.controls:
            self.client.controls[key] = make()
        made: T = self.client.controls[key]
        return made

    def watch(self, function: Callable[..., Any], *arguments: Any) -> Ending:
        """The child's raw ending, for callers that want its events or expect its death.

        The function gets a function that makes the part. It must make its own forks before it calls that,
        since a fork cannot use a device that has started.
        """
        call = (self._part, function, *arguments)
        return self.client.run(
            Job(_with_maker, call, self.folder, self.client.hang_timeout, verdict.excuses())
        )


def _with_maker(
    start: Callable[[], Backend], kind: type[Part], function: Callable[..., T], *arguments: Any
) -> T:
    def make_part() -> Part:
        backend, method = start(), PART_METHODS[kind]
        part = getattr(backend, method)()
        if not isinstance(part, kind):
            raise AdapterError(f"{method}() must return a {kind.__name__}; found {type(part).__name__}")
        check_not_declared_lacking(backend, method, part)
        return part

    return function(make_part, *arguments)


def _with_part(make_part: Callable[[], Part], function: Callable[..., T], *arguments: Any) -> T:
    return function(make_part(), *arguments)


def try_start(client: ForkServerClient) -> None:
    """Start the backend's device in a child, and raise what a clause would meet."""
    value_of(client.run(Job(_start_only, (), client.new_folder(), client.hang_timeout)))


def _start_only(start: Callable[[], Backend]) -> None:
    start()


def value_of(ending: Ending) -> Any:
    """What the child returned. Raises what it raised, or what its hang or death amounts to."""
    if ending.reply is None:
        raise _blame_for_silence(ending)
    reply: Reply = pickle.loads(ending.reply)
    for each in (*reply.remarks.excused, reply.failure):
        if isinstance(each, Violation) and each.see_output:
            each.output = ending.output
    verdict.add_remarks(reply.remarks)
    if reply.failure is not None:
        raise reply.failure
    return reply.value


def _blame_for_silence(ending: Ending) -> Exception:
    if ending.hung_after is None:
        kind: type[Exception] = Crash
        fate = f"the process {processes.describe_exit(ending.exit_code)}"
    else:
        kind, fate = Timeout, f"it hung for {ending.hung_after:.3g} s"
    if not ending.stage.operation:
        return kind(f"{fate} (outside the operation under test)")
    violation = Violation(ending.stage.operation, "it comes to an end", fate, see_output=True)
    violation.scenario, violation.output = ending.stage.scenario, ending.output
    return violation
