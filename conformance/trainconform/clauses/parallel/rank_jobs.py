"""Whole training jobs on several ranks, paused to look at their folder."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from trainconform.backend import Hook, NotRun, ParallelPart, Plan, Snapshot, TrainerPart
from trainconform.backend.part import AdapterError, lacks
from trainconform.backend.trainer import Runaway
from trainconform.clauses.parallel.one_process import Trajectory, expect_close_trajectories
from trainconform.clauses.parallel.ranks import Ranks
from trainconform.faults import state
from trainconform.faults.idle import wait_until_idle
from trainconform.harness import waiting
from trainconform.harness.expect import brief, checked_arrays, require, same_bits
from trainconform.harness.notices import Notices
from trainconform.harness.rank import RankContext, Task, meet
from trainconform.harness.rank_monitor import LaunchResult
from trainconform.harness.remote import value_of
from trainconform.harness.supervisor import Ending
from trainconform.harness.verdict import Violation, note, under_test
from trainconform.scenarios.seeding import seed_globals
from trainconform.scenarios.training import step_faults
from trainconform.scenarios.training.driver import list_snapshots
from trainconform.scenarios.training.probe import RecordingProbe, RunEnd, RunOptions
from trainconform.scenarios.training.runs import Run, expect_resumed
from trainconform.scenarios.training.trajectory import Aspect, expect_same_trajectory

T = TypeVar("T")


@dataclass(frozen=True)
class Pause:
    step: int
    late_rank: int | None = None
    """This rank waits before the step's save until the others are idle. With None, all pause after it."""


@dataclass(frozen=True)
class RankRuns:
    runs: list[Run]
    """By rank."""
    folders: dict[Pause, state.FolderState] = field(default_factory=dict)
    """The folder that killing all ranks would have left at each pause."""
    failure: Violation | None = None
    """The first exception, hang or death, in a job that was allowed to fail."""
    output: str = ""
    """The end of what the launch printed, if it ran this job alone."""


class _PausingProbe(RecordingProbe):
    def __init__(
        self, context: RankContext, plan: Plan, pauses: tuple[Pause, ...], options: RunOptions
    ) -> None:
        super().__init__(plan, options)
        self._rank, self._pids, self._pauses = context.rank, meet(), pauses
        self._folder = Path(plan.directory)

    def update(self, done: int, *arguments: Any, **keywords: Any) -> None:
        super().update(done, *arguments, **keywords)
        if (pause := Pause(int(done))) in self._pauses:
            meet()
            if self._rank == 0:
                step_faults.report((pause, state.take(self._folder)))
            meet()

    def fired(self, hook: Hook, name: str = "") -> None:
        super().fired(hook, name)
        if (pause := Pause(self._step, self._rank)) in self._pauses:
            step_faults.report((pause, wait_until_idle(self._pids, self._folder)))


def _trainer_of(part: ParallelPart) -> TrainerPart:
    trainer = part.trainer()
    if not isinstance(trainer, TrainerPart):
        raise AdapterError(f"trainer() must return a TrainerPart; found {type(trainer).__name__}")
    return trainer


def train(
    context: RankContext, plan: Plan, pauses: tuple[Pause, ...], operation: str, options: RunOptions
) -> RunEnd:
    """One rank's task. Of the options, it heeds the fault and `record_notices`."""
    trainer = _trainer_of(context.part)
    seed_globals(plan.seed)
    probe = _PausingProbe(context, plan, pauses, options)
    if options.fault:
        options.fault.prepare(plan)
    notices = Notices() if options.record_notices else None
    with under_test(operation, extra_seconds=waiting.hang_timeout):
        try:
            weights = trainer.train(plan, probe)
        except Runaway:
            raise NotRun("a run does not stop at its limit; see trainer.stops-at-limit") from None
    weights = checked_arrays(weights, list(plan.net.weights()), "what train() returns")
    return RunEnd(weights, warnings=notices.warned() if notices else "")


def _on_trainer(part: ParallelPart, function: Callable[..., T], *arguments: Any) -> T:
    return function(_trainer_of(part), *arguments)


def call_trainer(ranks: Ranks, function: Callable[..., T], *arguments: Any) -> T:
    """Like `ranks.call`, for a function that takes the part's trainer."""
    return ranks.call(_on_trainer, function, *arguments)


def with_supported(ranks: Ranks, plan: Plan, **features: Any) -> Plan:
    """Adds the features that the adapter supports to the plan, and notes the rest."""
    for name, value in features.items():
        if reason := call_trainer(ranks, lacks, replace(plan, **{name: value})):
            note(f"left out: {reason}")
        else:
            plan = replace(plan, **{name: value})
    return plan


def run_job(ranks: Ranks, size: int, plan: Plan, *pauses: Pause) -> RankRuns:
    """Runs a new job as the operation under test."""
    try:
        job = start_job(ranks, size, plan, pauses, "the run")
    except Violation:
        with ranks.control_afterwards():
            if plan.save_every:
                control_job(ranks, size, plan)
            else:
                start_job(ranks, size, replace(plan, steps=3), (), "")
        raise
    _check_adapter(job)
    missed = [pause for pause in pauses if pause not in job.folders]
    require(not missed, f"a hook of period 1 must fire on every rank after each step; missed {brief(missed)}")
    return job


def control_job(ranks: Ranks, size: int, plan: Plan) -> Snapshot:
    """A short run with no faults that deletes nothing. Returns its snapshot."""
    job = start_job(ranks, size, replace(plan, steps=3, keep=5), (), "")
    _check_adapter(job)
    found = call_trainer(ranks, list_snapshots, job.runs[0].folder)
    require(found, "snapshots() lists nothing after an uninterrupted run that saves")
    return found[0]


def restart(ranks: Ranks, job: RankRuns, pause: Pause, size: int | None = None) -> RankRuns:
    """Restarts the job from the folder that a kill during the pause would have left."""
    first = job.runs[0]
    state.restore(job.folders[pause], first.folder)
    return start_job(ranks, size or len(job.runs), replace(first.plan, resume=True), (), "the restart")


def start_job(ranks: Ranks, size: int, plan: Plan, pauses: tuple[Pause, ...], operation: str) -> RankRuns:
    """Runs the job with no control and no checks."""
    plan = replace(plan, directory=plan.directory or str(ranks.client.new_folder() / "run"))
    task = Task(train, (plan, pauses, operation, RunOptions()))
    runs = [run_of(plan, ending) for ending in ranks.endings(size, task)]
    return RankRuns(runs, dict(report for run in runs for report in run.fault_reports))


def run_of(plan: Plan, ending: Ending) -> Run:
    """A rank that gave no reply counts as killed: it died, or was left waiting for another."""
    try:
        end = RunEnd(killed=True) if ending.reply is None else value_of(ending)
    except Violation as violation:
        end = RunEnd(raised=violation.actual.removeprefix("it raised "))
    return Run(plan, [pickle.loads(event) for event in ending.events], end, seconds=0.0)


def jobs_of(ranks: Ranks, plan: Plan, result: LaunchResult) -> list[RankRuns]:
    """The jobs of a launch whose tasks all run this plan. The last may have failed."""
    jobs = [RankRuns([run_of(plan, ending) for ending in endings]) for endings in result.done]
    if result.failure is not None:
        result.failure.output = ranks.client.last_output
        try:
            value_of(result.failure)
        except Violation as violation:
            jobs.append(RankRuns([run_of(plan, ending) for ending in result.unfinished], failure=violation))
    return jobs


def _check_adapter(job: RankRuns) -> None:
    first, second, *_ = job.runs
    for run in job.runs:
        counts = [update.done for update in run.updates]
        require(
            counts and counts == list(range(len(counts))),
            f"on every rank, probe.update's `done` must count 0, 1, 2, ...; found {brief(counts)}",
        )
        if len(counts) != run.plan.steps:
            raise NotRun("an uninterrupted run does not stop at its limit; see trainer.stops-at-limit")
        if not same_bits(run.end.weights or {}, first.end.weights or {}):
            raise NotRun("the ranks end on different weights; see parallel.equals-one-process")
    require(first.updates[0].ids != second.updates[0].ids, "the ranks must load different samples")


@contextmanager
def on_rank(rank: int) -> Iterator[None]:
    """Names the rank in any violation."""
    try:
        yield
    except Violation as wrong:
        raise Violation(f"rank {rank}, {wrong.subject}", wrong.expected, wrong.actual) from None


def expect_each_rank_resumed(resumed: RankRuns, earlier: RankRuns, *steps: int) -> int:
    """All must begin at the same one of `steps`, with the earlier job's weights there."""
    for rank, run in enumerate(resumed.runs):
        with on_rank(rank):
            steps = (expect_resumed(run, earlier.runs[rank], *steps),)
    return steps[0]


def expect_continued(resumed: RankRuns, earlier: RankRuns, *steps: int) -> None:
    """Every rank must resume from one of `steps`, and then repeat the earlier job's steps."""
    step = expect_each_rank_resumed(resumed, earlier, *steps)
    for rank, (run, expected) in enumerate(zip(resumed.runs, earlier.runs, strict=True)):
        with on_rank(rank):
            expect_same_trajectory(run, expected, Aspect.SAMPLES | Aspect.RATE | Aspect.DRAWS)
    # Not bit for bit: a new process may sum the ranks' gradients in another order.
    found = [_trajectory_from(step, run) for run in resumed.runs]
    expect_close_trajectories(found, _trajectory_from(step, earlier.runs[0]), "adam", step + 1)


def _trajectory_from(step: int, run: Run) -> Trajectory:
    return Trajectory(
        [update.weights for update in run.updates if update.done >= step] + [run.end.weights or {}]
    )
