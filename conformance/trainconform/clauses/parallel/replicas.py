"""A rank's side of the parallel clauses: runs the controls, and then builds and trains a replica."""

import os
import shutil
import signal
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

import numpy as np

from trainconform.backend import Arrays, Net, ReplicaPlan
from trainconform.backend.part import AdapterError, check_supported
from trainconform.clauses.parallel.one_process import (
    Trajectory,
    batches,
    expect_close_trajectories,
    one_process,
)
from trainconform.harness.expect import brief, checked_arrays
from trainconform.harness.rank import RankContext, Task, meet
from trainconform.harness.verdict import Violation, attempt, describe, messages_of, scenario, under_test
from trainconform.scenarios import mlp
from trainconform.scenarios.training import step_faults

UNEVEN = Net(sizes=(4, 5, 5, 1))
"""61 values in 6 parameters. The last has fewer values than there are ranks."""
_EVEN = Net(sizes=(6, 6, 6, 6))
SAVED_AFTER = 3


class Refusal(Violation):
    """An exception that the clause allows. It ends the launch, as it would end a job."""


@dataclass(frozen=True)
class Trial:
    """Some steps of one replica on each rank."""

    label: str
    plan: ReplicaPlan
    steps: range = range(3)
    own_weights: bool = False
    """Each rank starts from different weights."""
    save_to: Path | None = None
    """Save here after `SAVED_AFTER` steps, and go on."""
    load_from: Path | None = None

    @property
    def task(self) -> Task:
        return Task(_run_trial, (self,))

    def describe(self, size: int) -> str:
        return f"{size} ranks, {self.label}"


def _run_trial(context: RankContext, trial: Trial) -> Trajectory:
    check_supported(context.part, trial.plan)
    _controls(context, trial)
    with scenario(trial.describe(context.size)), under_test("training on the ranks"):
        trajectory, error = attempt(
            lambda: _trajectory(context, trial), (Exception,) if trial.plan.unused else ()
        )
        if trajectory is None:
            assert error is not None
            raise Refusal("training on the ranks", "it succeeds", describe(error))
    return trajectory


def _controls(context: RankContext, trial: Trial) -> None:
    """Runs the plan without the wrapper, and then the wrapper without options on sizes that divide evenly."""
    plan = replace(trial.plan, alone=True, sharded=False)
    found = _trajectory(RankContext(context.part, 0, 1), Trial("", plan, trial.steps))
    mlp.require_initial_weights(plan.net, found.weights[0])
    try:
        expect_close_trajectories([found], one_process(plan, trial.steps, 1), plan.optimizer)
    except Violation as wrong:
        raise AdapterError(
            f"with ReplicaPlan.alone, the plan is not followed ({trial.label}): {wrong.subject}: "
            f"expected {wrong.expected}; found {wrong.actual}"
        ) from None
    plain = Trial("", ReplicaPlan(net=_EVEN, optimizer=plan.optimizer, sharded=trial.plan.sharded), range(1))
    if trial.save_to or trial.load_from:
        folder = Path("control").absolute()
        _trajectory(context, replace(plain, steps=range(SAVED_AFTER), save_to=folder))
        plain = replace(plain, load_from=folder)
    _trajectory(context, plain)
    meet()


def _trajectory(context: RankContext, trial: Trial) -> Trajectory:
    part, plan = context.part, trial.plan
    if trial.own_weights:
        plan = replace(plan, net=replace(plan.net, seed=plan.net.seed + context.rank))
    replica = part.build(plan)
    if trial.load_from:
        part.load(replica, trial.load_from)
    trajectory = Trajectory([mlp.checked_values(plan.net, part.read(replica))])
    for step in trial.steps:
        part.backward(replica, batches(plan, step, context.rank, context.size))
        if not plan.sharded:
            trajectory.gradients.append(_checked_gradients(part.gradients(replica), trajectory.weights[0]))
        part.step(replica)
        trajectory.weights.append(mlp.checked_values(plan.net, part.read(replica)))
        if trial.save_to and step + 1 == SAVED_AFTER:
            with _emptied(trial.save_to, context.rank):
                part.save(replica, trial.save_to)
    return trajectory


def _checked_gradients(found: Any, weights: Arrays) -> Arrays:
    if not isinstance(found, Mapping):
        raise AdapterError(f"gradients() must return a mapping; found {brief(found)}")
    zeros = {name: np.zeros_like(weights[name]) for name in weights if found.get(name, ...) is None}
    return checked_arrays({**found, **zeros}, weights, "what gradients() returns")


@contextmanager
def _emptied(folder: Path, rank: int) -> Iterator[None]:
    """Empties the folder, with a barrier on entry and on exit."""
    meet()
    if rank == 0:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
    meet()
    yield
    meet()


def try_minimize(context: RankContext) -> str | None:
    """What a sharded optimizer's `minimize` raises."""
    trial = Trial("a sharded optimizer", ReplicaPlan(net=UNEVEN, sharded=True))
    check_supported(context.part, trial.plan)
    _controls(context, trial)
    replica = context.part.build(trial.plan)
    (batch,) = batches(trial.plan, 0, context.rank, context.size)
    with scenario(trial.describe(context.size)), under_test("minimize()"):
        _, error = attempt(lambda: context.part.minimize(replica, batch))
    return None if error is None else messages_of(error).strip()


class RankFault(StrEnum):
    RAISES = "raises"
    DIES = "gets SIGKILL"
    HANGS = "hangs"


def train_and_fail(context: RankContext, failing_rank: int | None, fault: RankFault | None) -> None:
    """One rank fails after two steps, and the others continue into a collective."""
    plan = ReplicaPlan(net=_EVEN)
    replica = context.part.build(plan)
    for step in range(4):
        if step <= 2:
            meet()
        if step == 2 and context.rank == failing_rank:
            step_faults.report()
            if fault is RankFault.DIES:
                os.kill(os.getpid(), signal.SIGKILL)
            while fault is RankFault.HANGS:
                time.sleep(60)
            raise RuntimeError(step_faults.FAILURE_MESSAGE)
        context.part.backward(replica, batches(plan, step, context.rank, context.size))
        context.part.step(replica)
