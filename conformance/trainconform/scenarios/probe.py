"""The child's side of a training run: records what the run does, and injects its faults."""

import atexit
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from trainconform.backend import Array, Arrays, Hook, Plan, Probe, TrainerPart
from trainconform.backend.part import check_supported
from trainconform.backend.trainer import Runaway
from trainconform.harness import link
from trainconform.harness.verdict import attempt, describe, messages_of, under_test
from trainconform.scenarios import folders
from trainconform.scenarios.expect import brief, checked_arrays, checked_count, require
from trainconform.scenarios.seeding import seed_globals
from trainconform.scenarios.threads import ThreadHold

FAILURE_MESSAGE = "the suite made this step fail"


@dataclass(frozen=True, kw_only=True)
class Script:
    """What the suite does to a run. Steps are counts of finished updates."""

    fail_at: int | None = None
    fail_with: type[BaseException] = RuntimeError
    may_refuse: bool = False
    """An exception is an answer to record, though no failure was injected."""
    best_step: int = 0
    """Where the score is lowest. It rises on both sides."""
    hold_threads: tuple[int, int] | None = None
    """Keep other threads from running between these steps."""


@dataclass(frozen=True)
class Update:
    done: int
    ids: list[int]
    learning_rate: float
    weights: Arrays


@dataclass(frozen=True)
class Firing:
    label: str
    name: str
    step: int


@dataclass(frozen=True)
class Cleanup:
    kind: Literal["error hook", "finalizer"]


@dataclass(frozen=True)
class FilesAtRelease:
    contents: dict[Path, bytes]


@dataclass(frozen=True)
class End:
    """How `train` ended: with weights, with an exception, or not by itself."""

    weights: Arrays | None = None
    raised: str = ""
    raised_the_failure: bool = False
    runaway: bool = False


class Recorder(Probe):
    def __init__(self, plan: Plan, script: Script) -> None:
        self._plan = plan
        self._script = script
        self._names = list(plan.net.weights())
        self._step = 0
        self._calls_left = 3 * (plan.steps + (plan.epochs or 0) * plan.samples) + 20
        self._hold = ThreadHold() if script.hold_threads else None

    def update(self, done: int, ids: ArrayLike, learning_rate: float, weights: Mapping[str, Array]) -> None:
        done = checked_count(done, "probe.update's `done`")
        require(
            np.asarray(ids).dtype.kind in "iu", f"probe.update's `ids` must be integers; found {brief(ids)}"
        )
        require(
            isinstance(learning_rate, int | float | np.floating),
            f"probe.update's `learning_rate` must be a number; found {brief(learning_rate)}",
        )
        copies = checked_arrays(weights, self._names, "probe.update's `weights`")
        link.send(link.Kind.EVENT, Update(done, np.ravel(ids).tolist(), float(learning_rate), copies))
        self._step = done + 1
        self._calls_left -= 1
        if self._calls_left < 0:
            raise Runaway
        self._schedule_threads(done)
        if done == self._script.fail_at:
            raise self._script.fail_with(FAILURE_MESSAGE)

    def _schedule_threads(self, done: int) -> None:
        if self._hold is None or self._script.hold_threads is None:
            return
        begin, end = self._script.hold_threads
        self._hold.progress()
        if done == begin:
            self._hold.begin()
        elif done == end:
            link.send(link.Kind.EVENT, FilesAtRelease(folders.contents(Path(self._plan.directory))))
            self._hold.end()

    @property
    def score(self) -> float:
        return 1.0 + abs(self._step - self._script.best_step)

    def fired(self, hook: Hook, name: str = "") -> None:
        require(hook in self._plan.hooks, f"probe.fired takes one of plan.hooks; found {brief(hook)}")
        link.send(link.Kind.EVENT, Firing(hook.label, str(name), self._step))

    def on_error(self) -> None:
        link.send(link.Kind.EVENT, Cleanup("error hook"))

    def on_finalize(self) -> None:
        link.send(link.Kind.EVENT, Cleanup("finalizer"))


def train(part: TrainerPart, plan: Plan, script: Script, operation: str, extra_seconds: float) -> End:
    """A whole start of the job. With no `operation`, it is a control."""
    check_supported(part, plan)
    seed_globals(plan.seed)
    probe = Recorder(plan, script)
    with under_test(operation, extra_seconds):
        try:
            end = _train(part, plan, probe, script)
        except Runaway:
            return End(runaway=True)
        _exit_as_python_does()
    return end


def _train(part: TrainerPart, plan: Plan, probe: Probe, script: Script) -> End:
    may_raise = script.may_refuse or script.fail_at is not None
    catch = (Exception, SystemExit, KeyboardInterrupt) if may_raise else ()
    weights, error = attempt(lambda: part.train(plan, probe), catch)
    if error is not None:
        return End(raised=describe(error), raised_the_failure=FAILURE_MESSAGE in messages_of(error))
    return End(checked_arrays(weights, list(plan.net.weights()), "what train() returns"))


def _exit_as_python_does() -> None:
    """A fork skips both of these, and a framework may count on them to finish its last save."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
