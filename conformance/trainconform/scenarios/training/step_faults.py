"""What can befall a run at a chosen step. A fault is sent to the run's child, and acts there."""

import os
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from trainconform.backend import Plan
from trainconform.faults import state
from trainconform.harness import link
from trainconform.harness.second_process import SecondProcess
from trainconform.harness.verdict import attempt
from trainconform.harness.waiting import wait_until
from trainconform.scenarios.threads import ThreadHold

FAILURE_MESSAGE = "the suite made this step fail"
_LONGEST_DELAY = 5.0
"""Seconds. A longer timer is taken for a watchdog, which ends a job that does not answer."""

Trainer = Callable[[Plan], object]
"""Runs a whole job, with a probe of its own."""


@dataclass(frozen=True)
class Struck:
    """The event that proves that a fault happened."""

    detail: object = None


def report(detail: object = None) -> None:
    link.send(link.MessageKind.EVENT, Struck(detail))


@dataclass
class Fault:
    at: int
    """It begins at the top of the step that follows this many updates."""

    may_raise: ClassVar[bool] = False
    """An exception from the run is an answer to record, and no failure."""
    fatal: ClassVar[tuple[int, ...]] = ()
    """Signals of which the run may rightly die."""
    certain: ClassVar[bool] = True
    """A run in which it does not strike is an error."""

    def fork(self, plan: Plan, make_trainer: Callable[[], Trainer]) -> None:
        """Before the backend starts its device: the last moment at which the child may fork."""

    def prepare(self, plan: Plan) -> None:
        """Just before the run."""

    def begin(self) -> None: ...

    def next_step(self, done: int) -> None:
        """At the top of each later step."""

    def finish(self) -> None:
        """After the run."""


@dataclass
class FailStep(Fault):
    error: type[BaseException] = RuntimeError
    may_raise = True

    def begin(self) -> None:
        report()
        raise self.error(FAILURE_MESSAGE)


class Kill(Fault):
    fatal: ClassVar[tuple[int, ...]] = (signal.SIGKILL,)

    def begin(self) -> None:
        report()
        os.kill(os.getpid(), self.fatal[0])


class Terminate(Kill):
    fatal = (signal.SIGTERM,)
    may_raise = True

    def begin(self) -> None:
        earlier = threading.enumerate()
        super().begin()
        # A handler may put its answer off by some seconds, in which our tiny job would run to its end.
        timers = [
            thread
            for thread in threading.enumerate()
            if isinstance(thread, threading.Timer) and thread not in earlier
        ]
        wait_until(lambda: not any(timer.is_alive() and timer.interval <= _LONGEST_DELAY for timer in timers))


class Interrupt(Terminate):
    fatal = (signal.SIGINT,)


@dataclass
class HoldThreads(Fault):
    """Keeps other threads from running. Reports the folder's state as they go on; None if none came."""

    until: int

    def prepare(self, plan: Plan) -> None:
        self._hold, self._folder = ThreadHold(), Path(plan.directory)

    def begin(self) -> None:
        self._hold.begin()

    def next_step(self, done: int) -> None:
        self._hold.progress()
        if done == self.until:
            report(state.take(self._folder) if self._hold.caught_one() else None)
            self._hold.end()


@dataclass
class SecondJob(Fault):
    """Pauses the run while another job runs in its folder. Reports what became of that one."""

    other: Callable[[Plan], Plan]

    def fork(self, plan: Plan, make_trainer: Callable[[], Trainer]) -> None:
        def run(train: Trainer) -> int:
            link.disconnect()
            return 0 if attempt(lambda: train(self.other(plan)))[1] is None else 3

        self._job = SecondProcess(make_trainer, run)

    def prepare(self, plan: Plan) -> None:
        self._job.wait_until_ready()

    def begin(self) -> None:
        self._job.trigger()
        wait_until(lambda: self._job.poll() is not None)
        self._job.kill()
        report({0: "ran to its end", 3: "raised an error", -signal.SIGKILL: "waited"}.get(self._job.wait()))
