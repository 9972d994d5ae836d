"""Faults that are injected into a run at a chosen step. They are sent to the run's child, and act there."""

import os
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from trainconform.backend import Plan
from trainconform.harness import link
from trainconform.harness.waiting import wait_until

FAILURE_MESSAGE = "the suite made this step fail"
_MAX_TIMER_SECONDS = 5.0
"""A longer timer is taken for a watchdog that kills an unresponsive job."""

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


class Terminate(Kill):
    fatal_signals = (signal.SIGTERM,)
    may_raise = True

    def begin(self) -> None:
        earlier = threading.enumerate()
        super().begin()
        # A handler may delay its reaction by some seconds, in which our tiny job would finish.
        timers = [
            thread
            for thread in threading.enumerate()
            if isinstance(thread, threading.Timer) and thread not in earlier
        ]
        wait_until(
            lambda: not any(timer.is_alive() and timer.interval <= _MAX_TIMER_SECONDS for timer in timers)
        )


class Interrupt(Terminate):
    fatal_signals = (signal.SIGINT,)
