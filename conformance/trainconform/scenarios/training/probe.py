"""The child's side of a training run: records what the run does, and injects its faults."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from trainconform.backend import Array, Arrays, Hook, Plan, Probe, TrainerPart
from trainconform.backend.part import AdapterError, check_supported
from trainconform.backend.trainer import Runaway
from trainconform.harness import link
from trainconform.harness.expect import brief, checked_array, checked_arrays, checked_count, require
from trainconform.harness.notices import Notices
from trainconform.harness.rank import exit_as_python_does
from trainconform.harness.verdict import attempt, describe, messages_of, under_test
from trainconform.scenarios.seeding import seed_globals
from trainconform.scenarios.training.step_faults import FAILURE_MESSAGE, RunJob, StepFault


@dataclass(frozen=True)
class RunOptions:
    """What the suite does to a run."""

    fault: StepFault | None = None
    may_raise: bool = False
    """An exception from the run is recorded, and is not a violation."""
    record_notices: bool = False
    """Record the framework's warnings, logs and printed text."""
    best_step: int = 0
    """Where the score is lowest. It rises on both sides."""
    restored_step: int = 0
    """Whose score a restart gets if it evaluates before its first update."""
    extra_seconds: float = 0.0
    """Added to the hang timeout, for a client that backs off."""


@dataclass(frozen=True)
class Update:
    """The state at the start of one batch's step."""

    done: int
    ids: list[int]
    learning_rate: float
    weights: Arrays
    dataset_draws: list[int]
    dropout_draws: str
    loss_scale: float | None
    average: Arrays | None


@dataclass(frozen=True)
class LayerOutput:
    step: int
    dtype: str


@dataclass(frozen=True)
class HookCall:
    label: str
    name: str
    step: int


@dataclass(frozen=True)
class Cleanup:
    kind: Literal["error hook", "finalizer"]


@dataclass(frozen=True)
class RunEnd:
    """How `train` ended: it returned weights, raised, ran past its limit or was killed."""

    weights: Arrays | None = None
    raised: str = ""
    raised_the_failure: bool = False
    runaway: bool = False
    killed: bool = False
    notices: str = ""
    warnings: str = ""
    """Those of the notices that are warnings or log records."""


class RecordingProbe(Probe):
    def __init__(self, plan: Plan, options: RunOptions) -> None:
        self._plan = plan
        self._script = options
        self._names = list(plan.net.weights())
        self._step = 0
        self._calls_left = 3 * plan.accumulate * (plan.steps + (plan.epochs or 0) * plan.samples) + 20

    def update(
        self,
        done: int,
        ids: ArrayLike,
        learning_rate: float,
        weights: Mapping[str, Array],
        draws: ArrayLike | None = None,
        *,
        loss_scale: float | None = None,
        average: Mapping[str, Array] | None = None,
    ) -> None:
        done = checked_count(done, "probe.update's `done`")
        if np.asarray(ids).dtype.kind not in "iu":
            raise AdapterError(f"probe.update's `ids` must be integers; found {brief(ids)}")
        require(
            isinstance(learning_rate, int | float | np.floating),
            f"probe.update's `learning_rate` must be a number; found {brief(learning_rate)}",
        )
        require(draws is not None or not self._plan.dropout, "with Plan.dropout, probe.update needs `draws`")
        require(
            isinstance(loss_scale, int | float | np.floating) or not self._plan.loss_scale,
            f"with Plan.loss_scale, probe.update needs a number as `loss_scale`; found {brief(loss_scale)}",
        )
        if average is not None:
            average = checked_arrays(average, self._names, "probe.update's `average`")
        scale = None if loss_scale is None else float(loss_scale)
        noise, samples = np.divmod(np.ravel(ids), self._plan.samples)
        mask = "" if draws is None else "".join("1" if kept else "0" for kept in np.ravel(draws))
        copies = checked_arrays(weights, self._names, "probe.update's `weights`")
        link.send(
            link.MessageKind.EVENT,
            Update(
                done, samples.tolist(), float(learning_rate), copies, noise.tolist(), mask, scale, average
            ),
        )
        self._calls_left -= 1
        if self._calls_left < 0:
            raise Runaway
        if self._step != done + 1:
            self._step = done + 1
            self._inject_fault(done)

    def _inject_fault(self, done: int) -> None:
        fault = self._script.fault
        if fault is not None and done == fault.at:
            fault.begin()
        elif fault is not None and done > fault.at:
            fault.next_step(done)

    def computed(self, output: Array) -> None:
        dtype = checked_array(output, "probe.computed's `output`").dtype
        link.send(link.MessageKind.EVENT, LayerOutput(self._step, dtype.name))

    @property
    def score(self) -> float:
        return 1.0 + abs((self._step or self._script.restored_step) - self._script.best_step)

    def fired(self, hook: Hook, name: str = "") -> None:
        require(hook in self._plan.hooks, f"probe.fired takes one of plan.hooks; found {brief(hook)}")
        link.send(link.MessageKind.EVENT, HookCall(hook.label, str(name), self._step))

    def on_error(self) -> None:
        link.send(link.MessageKind.EVENT, Cleanup("error hook"))

    def on_finalize(self) -> None:
        link.send(link.MessageKind.EVENT, Cleanup("finalizer"))


def train(
    make_part: Callable[[], TrainerPart],
    plan: Plan,
    options: RunOptions,
    operation: str,
    extra_seconds: float,
    placed: Callable[[Plan], Plan] = lambda plan: plan,
) -> RunEnd:
    """Runs the job once. With an empty `operation`, the run is a control.

    Faults see `plan`, and the adapter gets what `placed` makes of it.
    """

    def seeded_part() -> TrainerPart:
        part = make_part()
        check_supported(part, plan)
        seed_globals(plan.seed)
        return part

    def make_trainer() -> RunJob:
        part = seeded_part()
        return lambda other: part.train(placed(other), RecordingProbe(other, RunOptions()))

    fault = options.fault or StepFault(at=-1)
    fault.fork(plan, make_trainer)
    part = seeded_part()
    fault.prepare(plan)
    plan = placed(plan)
    notices = Notices() if options.record_notices else None
    with under_test(operation, extra_seconds + options.extra_seconds):
        try:
            end = _train(part, plan, RecordingProbe(plan, options), options.may_raise or fault.may_raise)
            exit_as_python_does()
        except Runaway:
            end = RunEnd(runaway=True)
        finally:
            fault.finish()
    return replace(end, notices=notices.text(), warnings=notices.warned()) if notices else end


def _train(part: TrainerPart, plan: Plan, probe: Probe, may_raise: bool) -> RunEnd:
    catch = (BaseException,) if may_raise else ()
    weights, error = attempt(lambda: part.train(plan, probe), catch)
    if error is not None:
        return RunEnd(raised=describe(error), raised_the_failure=FAILURE_MESSAGE in messages_of(error))
    return RunEnd(checked_arrays(weights, list(plan.net.weights()), "what train() returns"))
