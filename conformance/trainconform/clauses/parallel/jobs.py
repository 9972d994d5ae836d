"""Whole jobs on several ranks: their snapshots and their restarts."""

from dataclasses import replace
from itertools import chain

from trainconform.backend import Hook, NotRun, Plan, TrainerPart
from trainconform.backend.part import check_supported
from trainconform.clause import Level, clause
from trainconform.clauses.parallel.rank_jobs import (
    Pause,
    RankRuns,
    call_trainer,
    control_job,
    expect_continued,
    restart,
    run_job,
    with_supported,
)
from trainconform.clauses.parallel.ranks import SIZES, Ranks
from trainconform.harness.expect import expect, expect_equal
from trainconform.harness.verdict import Violation, as_control, scenario
from trainconform.scenarios.training.driver import list_snapshots, read_weights
from trainconform.scenarios.training.runs import expect_resumed, expect_weights_of_step
from trainconform.scenarios.training.trajectory import requiring_repeatable

# An epoch has 5 batches on 2 ranks, the last of them short, and 3 on 3 ranks. Both need padding.
_PLAN = Plan(steps=12, samples=17, batch_size=2, save_every=2, keep=2)
_RESUME = "parallel.resume-per-rank"
_STOPS = {2: (8,), 3: (8, 6)}


def _steps_to_keep(trainer: TrainerPart) -> list[int]:
    return [12] if trainer.one_slot else [2, 4, 6, 8, 10, 12] if trainer.keeps_all else [10, 12]


def _expect_snapshots_hold_their_steps(ranks: Ranks, job: RankRuns) -> None:
    run, extra_seconds = job.runs[0], ranks.client.hang_timeout
    snapshots = call_trainer(ranks, list_snapshots, run.folder)
    try:
        left = sorted({snapshot.step for snapshot in snapshots})
        expect_equal(left, call_trainer(ranks, _steps_to_keep), "snapshots left")
        for snapshot in snapshots:
            name = f"the snapshot of step {snapshot.step}"
            weights = call_trainer(ranks, read_weights, snapshot, f"loading {name}", extra_seconds)
            expect_weights_of_step(weights, run, snapshot.step, f"weights in {name}")
    except Violation:
        with ranks.control_afterwards():
            control = control_job(ranks, len(job.runs), replace(run.plan, directory=""))
            call_trainer(ranks, read_weights, control, "", extra_seconds)
        raise


def _expect_harmless_kill(ranks: Ranks, job: RankRuns, hold: Pause) -> None:
    resumed = None
    try:
        resumed = restart(ranks, job, hold)
        expect_continued(resumed, job, hold.step - 2, hold.step)
    except Violation:
        # A restart that also goes wrong after an ordinary kill is another clause's violation.
        step = hold.step if resumed is None or _begins_at(resumed, hold.step) else hold.step - 2
        with ranks.control_afterwards(), as_control("a restart fails even without a fault", _RESUME):
            plain = run_job(ranks, len(job.runs), replace(job.runs[0].plan, directory=""), Pause(step))
            usual = restart(ranks, plain, Pause(step))
            expect_resumed(usual.runs[0], plain.runs[0], step)
        if resumed is None:
            raise
        expect_continued(resumed, usual, step)


def _begins_at(job: RankRuns, step: int) -> bool:
    return any(update.done == step for update in job.runs[0].updates[:1])


@clause(
    "parallel.one-snapshot-per-step",
    Level.CORE,
    source="PaddleSpeech, Snapshot's rank_zero_only; Orbax, its docs on atomicity",
    cost="The newest checkpoint lacks a slow rank's shard, and an older, complete one has been deleted.",
    cure="Let one rank commit and rotate, and only after all have written.",
)
def one_snapshot_per_step(ranks: Ranks) -> None:
    """When one rank is slow, a checkpoint counts only once it is complete, and rotation is correct.

    12 steps on 2 and 3 ranks, a save every 2, keep 2. The last rank is paused before the save at step 8, and
    rank 0 before the one at step 10, until the others are idle. Checkpoints 10 and 12 must remain, with the
    right weights. If the folder changed during a pause, a restart from that state must work as well as one
    from an undelayed save.
    """
    plan = replace(_PLAN, hooks=(Hook("before the save"),))
    call_trainer(ranks, check_supported, plan)
    for size in SIZES:
        holds = {Pause(8, late_rank=size - 1): Pause(7), Pause(10, late_rank=0): Pause(9)}
        with scenario(f"{size} ranks, 12 steps, keep 2; the last is late for save 8, rank 0 for save 10"):
            job = run_job(ranks, size, plan, *holds, *holds.values())
            _expect_snapshots_hold_their_steps(ranks, job)
        for hold, before in holds.items():
            if job.folders[hold] != job.folders[before]:
                call_trainer(ranks, check_supported, replace(plan, resume=True))
                label = f"a kill while rank {hold.late_rank} is late for save {hold.step}; a restart"
                with scenario(f"{size} ranks; {label}"):
                    _expect_harmless_kill(ranks, job, hold)


@clause(
    "parallel.resume-per-rank",
    Level.STRICT,
    source="Hugging Face's Trainer, one rng_state file for each rank",
    cost="After a restart the ranks repeat or skip samples, or all train on the same ones.",
    cure="Save and restore each rank's own data position and RNG state, with the sampler's epoch.",
)
def resume_per_rank(ranks: Ranks) -> None:
    """After a restart in a later epoch, every rank continues with its own samples, random numbers and
    weights.

    17 shuffled samples, with dropout if supported. New processes start from the folder as it was between two
    steps: mid-epoch on 2 and 3 ranks, and at an epoch boundary on 3. Samples, random numbers and the restored
    weights must match the uninterrupted run exactly, and later weights within the tolerances of
    parallel.equals-one-process.
    """
    plan = replace(_PLAN, shuffle=True)
    call_trainer(ranks, check_supported, replace(plan, resume=True))
    plan = with_supported(ranks, plan, dropout=0.5)
    for size, stops in _STOPS.items():
        with as_control("an uninterrupted run fails", see="parallel.one-snapshot-per-step"):
            job = run_job(ranks, size, plan, *map(Pause, stops))
        for stop in stops:
            try:
                with scenario(
                    f"{size} ranks, shuffled; a kill after step {stop}, which was saved; a restart"
                ):
                    expect_continued(restart(ranks, job, Pause(stop)), job, stop)
            except Violation:
                with requiring_repeatable(), ranks.control_afterwards():
                    expect_continued(run_job(ranks, size, plan), job, 0)
                raise


@clause(
    "parallel.resume-other-world",
    Level.STRICT,
    source="PyTorch, ElasticDistributedSampler of torch.distributed.elastic",
    cost="A job restarted on a different number of machines repeats some samples and skips others.",
    cure="Save which samples of the epoch have been read, and split the rest among the new ranks.",
)
def resume_other_world(ranks: Ranks) -> None:
    """After resuming mid-epoch with a different world size, no sample is repeated or skipped, apart from
    padding.

    24 shuffled samples, in batches of 2 per rank. The job is killed in its second epoch and goes from 2 ranks
    to 3, or from 3 to 2. Every rank must start at the saved step with its weights. All unread samples must
    follow, in any order, in the fewest possible steps.
    """
    plan = replace(_PLAN, samples=24, shuffle=True)
    call_trainer(ranks, check_supported, replace(plan, resume=True))
    for size, stop, new_size in [(2, 8, 3), (3, 6, 2)]:
        with as_control("an uninterrupted run fails", see="parallel.one-snapshot-per-step"):
            job = run_job(ranks, size, plan, Pause(stop))
        unread = _unread_rows(job, stop)
        with scenario(f"{size} ranks, shuffled; a kill after step {stop}; a restart on {new_size}"):
            _expect_rows_come_first(_restart_on(ranks, job, stop, new_size), unread)


def _rows_by_step(job: RankRuns) -> list[list[int]]:
    steps = zip(*(run.updates for run in job.runs), strict=False)
    return [[row for update in updates for row in update.ids] for updates in steps]


def _unread_rows(job: RankRuns, stop: int) -> set[int]:
    """The rows of the second epoch that were still unread at `stop`."""
    steps, samples = _rows_by_step(job), job.runs[0].plan.samples
    rows = list(chain(*steps))
    if any(sorted(rows[start : start + samples]) != list(range(samples)) for start in (0, samples)):
        raise NotRun(
            "the epochs of an uninterrupted run do not have each row once; see loader.ranks-partition"
        )
    return set(rows[sum(map(len, steps[:stop])) : 2 * samples])


def _restart_on(ranks: Ranks, job: RankRuns, stop: int, size: int) -> RankRuns:
    def resumed_on(size: int) -> RankRuns:
        resumed = restart(ranks, job, Pause(stop), size)
        for run in resumed.runs:
            expect_resumed(run, job.runs[0], stop)
        return resumed

    try:
        return resumed_on(size)
    except Violation:
        with ranks.control_afterwards(), as_control("a restart on the same ranks fails", _RESUME):
            resumed_on(len(job.runs))
        raise


def _expect_rows_come_first(resumed: RankRuns, unread: set[int]) -> None:
    rows: list[int] = []
    for step in _rows_by_step(resumed):
        if len(rows) < len(unread):
            rows += step
    lost = sorted(unread.difference(rows))
    repeats = len(rows) - len(unread.intersection(rows))
    actual = f"{len(lost)} of them are not among the next {len(rows)}, of which {repeats} are repeats: {lost}"
    expect(not lost, "the rest of the epoch", f"its {len(unread)} unread rows", actual)
