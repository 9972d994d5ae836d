"""Asynchronous saves. The background writers are paused, so that training always overtakes the save."""

from dataclasses import replace

from trainconform.backend import NotRun, Plan
from trainconform.clause import Level, clause
from trainconform.faults import state
from trainconform.harness.expect import brief, expect
from trainconform.harness.verdict import as_control, note, partial, scenario
from trainconform.scenarios.both_modes import Mode, in_both_modes
from trainconform.scenarios.training import folders
from trainconform.scenarios.training.driver import Training
from trainconform.scenarios.training.probe import RunOptions
from trainconform.scenarios.training.runs import Run, expect_resumed
from trainconform.scenarios.training.trajectory import expect_same_trajectory
from trainconform.scenarios.training.writers import PauseWriters


@clause(
    "snapshot.async-isolated",
    Level.CORE,
    source="https://github.com/Lightning-AI/pytorch-lightning/issues/20953",
    cost="A checkpoint silently holds weights from a later step, or from several.",
    cure="Copy the tensors before the save call returns, so that the writer does not read live ones.",
)
@in_both_modes
def async_isolated(trainer: Training, mode: Mode) -> None:
    """An asynchronous save captures the state at the time of the call, while training continues.

    The framework's Python threads and forked processes are paused from the save until two more updates are
    done. The checkpoint must have its step's weights, and must resume like a synchronous one (later
    checkpoints are removed first). The result is `not-run` if nothing was paused, or if the checkpoint was
    complete before the writer was released.
    """
    plan = Plan(steps=8, save_every=5, keep=5, background=True, graph=mode.graph)
    with scenario("a background save at step 5, whose writer is held until step 7"):
        run = trainer.run(plan, RunOptions(PauseWriters(4, until=7)))
        snapshots = [snapshot for snapshot in trainer.snapshots(run) if snapshot.step == 5]
        expect(snapshots, "snapshots left", "step 5 among them", brief(trainer.steps_left(run)))
        trainer.expect_holds_its_step(run, snapshots[0])
        (at_release,), name = run.fault_reports, snapshots[0].path.relative_to(run.folder)
        overlapped = at_release is not None and (
            state.files_under(at_release, name) != state.files_under(state.take(run.folder), name)
        )
        _expect_same_restart_as_synchronous(trainer, run)
    if not overlapped:
        raise NotRun(
            "the save could not be made to overlap training: it has no Python thread or fork to pause"
        )


def _expect_same_restart_as_synchronous(trainer: Training, run: Run) -> None:
    """The weights are only part of the state. The rest shows in the steps after a restart."""
    if reason := trainer.lacks(replace(run.plan, resume=True)):
        note(f"only the weights were compared: {reason}")
        return
    trainer.require_resume(run.plan.graph)
    synchronous = trainer.run(replace(run.plan, directory="", background=False))
    if not run.repeats(synchronous):
        note("only the weights were compared: two uninterrupted runs disagree")
        return
    # A framework that also saves at the end would resume from that save.
    for snapshot in [*trainer.snapshots(run), *trainer.snapshots(synchronous)]:
        if snapshot.step > 5:
            folders.remove(snapshot.path)
    further = 10  # as far as the next save: a background writer that was never used may fail to close
    try:
        with as_control("a restart does not resume from step 5", see="crash.missing-part"):
            expected = trainer.restart(synchronous, steps=further)
            expect_resumed(expected, synchronous, 5)
    except NotRun as reason:
        partial(f"only the weights were compared: {reason}")
        return
    expect_same_trajectory(trainer.restart(run, steps=further), expected)
