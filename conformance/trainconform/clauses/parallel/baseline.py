"""An uninterrupted job on several ranks, against which a restart is shown to hold one whole save."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from trainconform.backend import Arrays, Plan
from trainconform.backend.part import check_supported
from trainconform.clauses.parallel.rank_jobs import Pause, RankRuns, call_trainer, expect_continued, run_job
from trainconform.clauses.parallel.ranks import Ranks
from trainconform.clauses.parallel.restarts import restart_alone
from trainconform.faults.state import FolderState
from trainconform.harness.expect import expect, expect_same_bits, same_bits
from trainconform.harness.verdict import Violation, as_control
from trainconform.scenarios.training.probe import Update
from trainconform.scenarios.training.save_cases import EVERY
from trainconform.scenarios.training.trajectory import expect_same_trajectory, requiring_repeatable

_STEPS = 8


@dataclass(frozen=True, eq=False)
class Save:
    """A finished save, or the start of a job."""

    name: str
    step: int
    weights: Arrays
    files: FolderState


@dataclass
class Baseline:
    ranks: Ranks
    size: int
    straight: RankRuns
    saves: list[Save]
    _controls: dict[tuple[Save, Plan], RankRuns] = field(default_factory=dict)

    @classmethod
    def of(cls, ranks: Ranks, size: int) -> "Baseline":
        # Each save is at the end of an epoch, where most frameworks resume best.
        plan = Plan(steps=_STEPS, samples=2 * EVERY * size, batch_size=2, save_every=EVERY, keep=2)

        def run() -> Baseline:
            call_trainer(ranks, check_supported, replace(plan, resume=True))
            with as_control("an uninterrupted run fails", see="parallel.one-snapshot-per-step"):
                job = run_job(ranks, size, plan, *map(Pause, range(0, _STEPS, EVERY)))
            baseline = cls(ranks, size, job, [])
            baseline.saves += [baseline.save(pause.step, files) for pause, files in job.folders.items()]
            return baseline

        return ranks.shared(("baseline", size), run)

    @property
    def plan(self) -> Plan:
        """All jobs that are compared with this one use its folder, since a checkpoint may hold its path."""
        return self.straight.runs[0].plan

    def save(self, step: int, files: FolderState) -> Save:
        return Save(f"step {step}", step, self.straight.runs[0].weights_at(step) or {}, files)

    def require_repeated_by(self, job: RankRuns) -> None:
        run = job.runs[0]
        with requiring_repeatable():
            expect_same_trajectory(replace(run, end=replace(run.end, killed=True)), self.straight.runs[0])

    def control(self, save: Save, plan: Plan) -> RankRuns:
        """A restart from the intact save. If that fails, the clause is `not-run`."""
        if (save, plan) not in self._controls:
            see = "parallel.resume-per-rank"
            with self.ranks.control_afterwards(), as_control("a restart fails even without a fault", see):
                job = restart_alone(self.ranks, self.size, plan, save.files)
                expect_finished(job)
                save_that_began(job, [save])
                for run in job.runs[1:]:
                    expect_same_bits(
                        run.end.weights or {}, job.runs[0].end.weights or {}, "the ranks' weights"
                    )
            self._controls[save, plan] = job
        return self._controls[save, plan]

    def expect_resumed_from(self, restart: RankRuns, *steps: int, saves: Sequence[Save] = ()) -> None:
        """The restart must work, from the whole save of one of these steps. The first is the control's."""
        try:
            expect_finished(restart)
            expect_begins_at(restart, *steps)
        except Violation:
            self.control(next(each for each in self.saves if each.step == steps[0]), self.plan)
            raise
        self.expect_one_save(restart, [*self.saves, *saves])

    def expect_one_save(self, restart: RankRuns, saves: Sequence[Save]) -> None:
        """All ranks begin with one save's weights, and go on as from that save, which shows its moments."""
        try:
            save = save_that_began(restart, saves)
        except Violation:
            self.control(self.saves[1], self.plan)
            raise
        if restart.failure:
            return None
        with suppress(Violation):
            return expect_continued(restart, self.straight, save.step)
        plan = replace(restart.runs[0].plan, background=False)
        control = self.control(save, plan)
        try:
            expect_continued(restart, control, save.step)
        except Violation as wrong:
            self._require_repeatable(save, plan)
            raise as_later_steps(wrong, save.name) from None

    def _require_repeatable(self, save: Save, plan: Plan) -> None:
        def repeat() -> None:
            with self.ranks.control_afterwards(), requiring_repeatable():
                again = restart_alone(self.ranks, self.size, plan, save.files)
                expect_finished(again)
                expect_continued(again, self.control(save, plan), save.step)

        self.ranks.shared(("repeatable", save, plan), repeat)


def as_later_steps(wrong: Violation, save: str) -> Violation:
    """For a restart that began with the right weights."""
    actual = f"{wrong.subject}: {wrong.actual}, not {wrong.expected}"
    return Violation(f"the steps after {save}", "as from that save intact", actual)


def expect_finished(job: RankRuns) -> None:
    if job.failure:
        raise job.failure


def expect_begins_at(restart: RankRuns, *steps: int) -> None:
    expected = f"step {' or '.join(map(str, sorted(steps)))}"
    for rank, run in enumerate(restart.runs):
        subject = f"rank {rank}, where the restart begins"
        expect(run.updates, subject, expected, "it made no update")
        expect(run.updates[0].done in steps, subject, expected, f"step {run.updates[0].done}")


def save_that_began(restart: RankRuns, saves: Sequence[Save]) -> Save:
    subject, expected = "what the restart begins with", "one save, on all ranks"
    expect(all(run.updates for run in restart.runs), subject, expected, "a rank made no update")
    firsts = [run.updates[0] for run in restart.runs]
    for save in saves:
        if all(first.done == save.step and same_bits(first.weights, save.weights) for first in firsts):
            return save
    held = [_held_by(first, saves) for first in firsts]
    by_rank = "; ".join(f"rank {rank} is {text}" for rank, text in enumerate(held))
    raise Violation(subject, expected, by_rank if len(set(held)) > 1 else f"it is {held[0]}")


def _held_by(update: Update, saves: Sequence[Save]) -> str:
    """Names the fewest saves that together explain every element of the weights."""

    def flat(weights: Arrays) -> np.ndarray[tuple[int], np.dtype[np.float32]]:
        return np.concatenate([weights[name].ravel() for name in sorted(weights)])

    found, names = flat(update.weights), []
    unexplained = np.ones(len(found), bool)
    matches = {save.name: flat(save.weights) == found for save in saves}
    while unexplained.any():
        names.append(max(matches, key=lambda name: int((matches[name] & unexplained).sum())))
        if not (matches[names[-1]] & unexplained).any():
            return f"at step {update.done}, with weights that no save has"
        unexplained &= ~matches[names[-1]]
    mixture = "a mixture of " if names[1:] else ""
    return f"at step {update.done}, with {mixture}the weights of {' and '.join(sorted(names))}"
