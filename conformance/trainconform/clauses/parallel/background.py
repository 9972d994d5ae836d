"""Background saves on several ranks. Every rank's writer is paused, so that training overtakes the save."""

from dataclasses import replace
from pathlib import Path

from trainconform.backend import NotRun, Plan
from trainconform.backend.part import check_supported
from trainconform.clause import Level, clause
from trainconform.clauses.parallel.baseline import expect_finished
from trainconform.clauses.parallel.rank_jobs import (
    RankRuns,
    call_trainer,
    expect_continued,
    expect_each_rank_resumed,
    run_of,
    train,
    with_supported,
)
from trainconform.clauses.parallel.ranks import Ranks
from trainconform.clauses.parallel.restarts import restart_alone
from trainconform.faults import state
from trainconform.harness.expect import brief, expect
from trainconform.harness.rank import Task
from trainconform.harness.verdict import as_control, scenario
from trainconform.scenarios.training import folders
from trainconform.scenarios.training.driver import list_snapshots
from trainconform.scenarios.training.probe import RunOptions
from trainconform.scenarios.training.step_faults import StepFault
from trainconform.scenarios.training.trajectory import expect_same_trajectory, requiring_repeatable
from trainconform.scenarios.training.writers import PauseWriters

_SIZE, _SAVED = 2, 5
_PLAN = Plan(steps=8, samples=16, batch_size=2, save_every=_SAVED, keep=5, background=True)


@clause(
    "parallel.async-isolated",
    Level.CORE,
    source="PyTorch, async_save of torch.distributed.checkpoint",
    cost="A checkpoint silently holds one rank's shard from a later step.",
    cure="On every rank, copy the share before the save call returns, with the moments and the RNG state.",
)
def async_isolated(ranks: Ranks) -> None:
    """A background save on several ranks holds every rank's state at the time of the call.

    On 2 ranks, with shuffling and dropout if supported, each rank's Python threads and forks are paused from
    the save at step 5 until two more updates are done. Later checkpoints are removed. Every rank must resume
    with that step's weights, and go on as after a synchronous save. The result is `not-run` if nothing was
    paused, or if the checkpoint was complete before the writers were released.
    """
    call_trainer(ranks, check_supported, replace(_PLAN, resume=True))
    plan = with_supported(ranks, _PLAN, shuffle=True, dropout=0.5)
    with as_control(
        f"a restart does not resume from a synchronous save of step {_SAVED}", "parallel.resume-per-rank"
    ):
        synchronous = _run(ranks, replace(plan, background=False), None)
        expected = _restart(ranks, synchronous, _folder_of_the_save(ranks, synchronous)[1])
    with scenario(f"{_SIZE} ranks; a background save at step {_SAVED}, whose writers are held until step 7"):
        job = _run(ranks, plan, PauseWriters(_SAVED - 1, until=7))
        with requiring_repeatable():
            expect_same_trajectory(job.runs[0], synchronous.runs[0])
        name, saved = _folder_of_the_save(ranks, job)
        expect_continued(_restart(ranks, job, saved), expected, _SAVED)
    held = [files for run in job.runs for files in run.fault_reports if files is not None]
    if all(state.files_under(files, name) == state.files_under(saved, name) for files in held):
        raise NotRun(
            "the save could not be made to overlap training: it has no Python thread or fork to pause"
        )


def _run(ranks: Ranks, plan: Plan, fault: StepFault | None) -> RankRuns:
    plan = replace(plan, directory=str(ranks.client.new_folder() / "run"))
    endings = ranks.endings(_SIZE, Task(train, (plan, (), "the run", RunOptions(fault))))
    return RankRuns([run_of(plan, ending) for ending in endings])


def _folder_of_the_save(ranks: Ranks, job: RankRuns) -> tuple[Path, state.FolderState]:
    """The snapshot's name, and the folder without later ones, since a framework may also save at the end."""
    folder = job.runs[0].folder
    snapshots = call_trainer(ranks, list_snapshots, folder)
    steps = [each.step for each in snapshots]
    expect(_SAVED in steps, "snapshots left", f"step {_SAVED} among them", brief(steps))
    for snapshot in snapshots:
        if snapshot.step > _SAVED:
            folders.remove(snapshot.path)
    return snapshots[steps.index(_SAVED)].path.relative_to(folder), state.take(folder)


def _restart(ranks: Ranks, job: RankRuns, files: state.FolderState) -> RankRuns:
    # As far as the next save: a background writer that was never used may fail to close.
    restart = restart_alone(ranks, _SIZE, replace(job.runs[0].plan, steps=2 * _SAVED), files)
    expect_finished(restart)
    expect_each_rank_resumed(restart, job, _SAVED)
    return restart
