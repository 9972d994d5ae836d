"""Whole jobs on several ranks: their snapshots, their restarts, and their end when one rank fails."""

from dataclasses import replace

from trainconform.backend import Hook, NotRun, Plan
from trainconform.clause import Level, clause
from trainconform.harness import processes
from trainconform.harness.rank import Launch, Task
from trainconform.harness.verdict import Violation, as_control, note, scenario
from trainconform.scenarios import rank_jobs
from trainconform.scenarios.expect import expect, expect_equal, require
from trainconform.scenarios.rank_jobs import Job, Pause, expect_continued, restart, run_job
from trainconform.scenarios.ranks import SIZES, Ranks
from trainconform.scenarios.replicas import train_and_fail
from trainconform.scenarios.runs import expect_resumed, expect_weights_of_step

# An epoch has 5 batches on 2 ranks, the last of them short, and 3 on 3 ranks. Both need padding.
_PLAN = Plan(steps=12, samples=17, batch_size=2, save_every=2, keep=2)
_STOPS = {2: (8,), 3: (8, 6)}


def _expect_snapshots_hold_their_steps(ranks: Ranks, job: Job) -> None:
    run = job.runs[0]
    snapshots = ranks.call(rank_jobs.snapshots_in, run.folder)
    try:
        expect_equal(sorted({snapshot.step for snapshot in snapshots}), [10, 12], "snapshots left")
        for snapshot in snapshots:
            name = f"the snapshot of step {snapshot.step}"
            weights = ranks.call(rank_jobs.weights_in, snapshot, f"loading {name}")
            expect_weights_of_step(weights, run, snapshot.step, f"weights in {name}")
    except Violation:
        with ranks.control_afterwards():
            plain = rank_jobs.control_job(ranks, len(job.runs), replace(run.plan, directory=""))
            ranks.call(rank_jobs.weights_in, plain, "")
        raise


def _expect_harmless_kill(ranks: Ranks, job: Job, hold: Pause) -> None:
    resumed = None
    try:
        resumed = restart(ranks, job, hold)
        expect_continued(resumed, job, hold.step - 2, hold.step)
    except Violation:
        # What a restart gets wrong after any kill is another clause's matter.
        step = hold.step if resumed is None or _begins_at(resumed, hold.step) else hold.step - 2
        with (
            ranks.control_afterwards(),
            as_control("an undisturbed restart fails", "parallel.resume-per-rank"),
        ):
            plain = run_job(ranks, len(job.runs), replace(job.runs[0].plan, directory=""), Pause(step))
            usual = restart(ranks, plain, Pause(step))
            expect_resumed(usual.runs[0], plain.runs[0], step)
        if resumed is None:
            raise
        expect_continued(resumed, usual, step)


def _begins_at(job: Job, step: int) -> bool:
    return any(update.done == step for update in job.runs[0].updates[:1])


@clause(
    "parallel.one-snapshot-per-step",
    Level.CORE,
    source="PaddleSpeech, Snapshot's rank_zero_only; Orbax, its docs on atomicity",
    cost="The newest snapshot lacks a slow rank's part, and an older, whole one was deleted for it.",
    cure="Let one rank commit and rotate, and only after all have written.",
)
def one_snapshot_per_step(ranks: Ranks) -> None:
    """With one rank delayed, each save is whole before it counts, and rotation is right.

    12 steps on 2 and 3 ranks, a save every 2, keep 2. The last rank is held before save 8, and rank 0 before
    save 10, until the others can do no more without it. Saves 10 and 12 must remain, with their steps'
    weights. If the folder changed during a hold, the job is restarted from the folder as it was then. That
    must go as well as a restart from a save in which no rank was held.
    """
    plan = replace(_PLAN, hooks=(Hook("before the save"),))
    ranks.call(rank_jobs.require_supported, plan)
    for size in SIZES:
        holds = {Pause(8, late_rank=size - 1): Pause(7), Pause(10, late_rank=0): Pause(9)}
        with scenario(f"{size} ranks, 12 steps, keep 2; the last is late for save 8, rank 0 for save 10"):
            job = run_job(ranks, size, plan, *holds, *holds.values())
            _expect_snapshots_hold_their_steps(ranks, job)
        for hold, before in holds.items():
            if job.folders[hold] != job.folders[before]:
                ranks.call(rank_jobs.require_supported, replace(plan, resume=True))
                words = f"a kill while rank {hold.late_rank} is late for save {hold.step}; a restart"
                with scenario(f"{size} ranks; {words}"):
                    _expect_harmless_kill(ranks, job, hold)


@clause(
    "parallel.resume-per-rank",
    Level.STRICT,
    source="Hugging Face's Trainer, one rng_state file for each rank",
    cost="After a restart the ranks repeat or skip samples, or all train on the same ones.",
    cure="Save each rank's position and generators, with the sampler's epoch, and give each rank its own.",
)
def resume_per_rank(ranks: Ranks) -> None:
    """After a restart in a later epoch, every rank goes on with its own samples, draws and weights.

    17 shuffled samples, with dropout if the adapter has it. New processes start from the folder as it was
    between two steps: mid-epoch on 2 and 3 ranks, and at an epoch's end on 3. Samples, draws and the first
    weights must be the straight run's exactly, and later weights within the tolerance of
    parallel.equals-one-process.
    """
    plan = replace(_PLAN, shuffle=True)
    ranks.call(rank_jobs.require_supported, replace(plan, resume=True))
    if reason := ranks.call(rank_jobs.trainer_lacks, replace(plan, dropout=0.5)):
        note(f"left out: {reason}")
    else:
        plan = replace(plan, dropout=0.5)
    for size, stops in _STOPS.items():
        with as_control("a straight run fails", see="parallel.one-snapshot-per-step"):
            job = run_job(ranks, size, plan, *map(Pause, stops))
        for stop in stops:
            try:
                with scenario(
                    f"{size} ranks, shuffled; a kill after step {stop}, which was saved; a restart"
                ):
                    expect_continued(restart(ranks, job, Pause(stop)), job, stop)
            except Violation:
                _require_repeatable(ranks, job, plan)
                raise


def _require_repeatable(ranks: Ranks, job: Job, plan: Plan) -> None:
    try:
        with ranks.control_afterwards():
            expect_continued(run_job(ranks, len(job.runs), plan), job, 0)
    except Violation as violation:
        raise NotRun(f"two plain runs disagree ({violation.subject}), so nothing can be compared") from None


@clause(
    "parallel.rank-failure-ends-job",
    Level.STRICT,
    source="mpi4py, its docs on exceptions and deadlocks; PyTorch, torchrun's failure modes",
    cost="A dead job holds its machines until its time limit, or is taken for a success.",
    cure="Abort all ranks on an uncaught exception, and let the launcher pass a failure on.",
)
def rank_failure_ends_job(ranks: Ranks) -> None:
    """When one rank raises or dies, all ranks end soon, and the launcher exits with a failure status.

    Under the framework's own launcher, between two steps: rank 1 of 2 raises, rank 0 of 3 raises, and rank 2
    of 3 gets SIGKILL. Nothing catches the exception. Soon means within the patience.
    """
    well = Task(train_and_fail, (None, False))
    status = ranks.launch(Launch(2, (well,), finale=well)).status
    fate = "does not end" if status is None else processes.describe_exit(status)
    require(status == 0, f"the launcher {fate} after a job in which no rank fails")
    for size, rank, dies in [(2, 1, False), (3, 0, False), (3, 2, True)]:
        account = ranks.launch(Launch(size, (well,), finale=Task(train_and_fail, (rank, dies))))
        require(account.finale_events, f"the fault never fired: rank {rank} did not get to its third step")
        with scenario(f"{size} ranks; rank {rank} {'gets SIGKILL' if dies else 'raises'} after step 2"):
            if account.survivors or account.status is None:
                left = (
                    f"ranks {account.survivors} still run" if account.survivors else "the launcher still runs"
                )
                raise Violation("the job", "it comes to an end", left, see_output=True)
            expect(account.status != 0, "the launcher's exit status", "a failure", "0")
