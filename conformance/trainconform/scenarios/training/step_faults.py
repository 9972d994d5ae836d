"""Faults that are injected into a run at a chosen step. They are sent to the run's child, and act there."""

import os
import signal
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from trainconform.backend import Plan
from trainconform.harness import link

FAILURE_MESSAGE = "the suite made this step fail"

RunJob = Callable[[Plan], object]
"""Runs a whole job, with a probe of its own."""


@dataclass(frozen=True)
class FaultReport:
    """The event that proves that a fault happened."""

    detail: object = None


def report(detail: object = None) -> None:
    link.send(link.MessageKind.EVENT, FaultReport(detail))


@dataclass
class StepFault:
    at: int
    """The fault begins at the start of the step that follows this many updates."""

    may_raise: ClassVar[bool] = False
    """An exception from the run is recorded, and is not a violation."""
    fatal_signals: ClassVar[tuple[int, ...]] = ()
    """The signals that are allowed to kill the run."""
    must_fire: ClassVar[bool] = True
    """It is an error if the fault never fires."""

    def fork(self, plan: Plan, make_trainer: Callable[[], RunJob]) -> None:
        """Called before the backend starts its device, after which the child must not fork."""

    def prepare(self, plan: Plan) -> None:
        """Called just before the run."""

    def begin(self) -> None: ...

    def next_step(self, done: int) -> None:
        """Called at the start of each later step."""

    def finish(self) -> None:
        """Called after the run."""


@dataclass
class FailStep(StepFault):
    error: type[BaseException] = RuntimeError
    may_raise = True

    def begin(self) -> None:
        report()
        raise self.error(FAILURE_MESSAGE)


class Kill(StepFault):
    fatal_signals: ClassVar[tuple[int, ...]] = (signal.SIGKILL,)

    def begin(self) -> None:
        report()
        os.kill(os.getpid(), self.fatal_signals[0])
