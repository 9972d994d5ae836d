"""Saves whose writes fail, because the disk is full or the folder is read-only."""

from collections.abc import Iterator

from trainconform.clause import Level, clause
from trainconform.clauses.crash.failed_saves import FailedSave, failed_saves
from trainconform.clauses.crash.refused_saves import refused_saves
from trainconform.harness.expect import expect
from trainconform.harness.verdict import note, sweep
from trainconform.scenarios.training.driver import Training
from trainconform.scenarios.training.on_store import StoreTraining
from trainconform.scenarios.training.runs import expect_resumed
from trainconform.scenarios.training.save_cases import EVERY, SaveCase, require_linux

_POINTS = "failure points"


def _failures(trainer: Training, save: SaveCase) -> Iterator[FailedSave]:
    return refused_saves(trainer, save) if isinstance(trainer, StoreTraining) else failed_saves(trainer, save)


@clause(
    "crash.write-error-reported",
    Level.CORE,
    source="https://github.com/Lightning-AI/pytorch-lightning/issues/21800",
    cost="The job trains for days, saves nothing, and exits successfully.",
    cure="Let the error propagate. Re-raise a background writer's error in the training thread.",
)
def write_error_reported(trainer: Training) -> None:
    """A full disk or a failed write raises, even in an asynchronous save.

    The folder becomes read-only (even for root); the disk fills at several offsets and at each file; and each
    writing system call fails in turn. The run must raise before it ends, unless the checkpoint is complete
    anyway. On an object store, each request that changes it is refused, alone and with all later ones.
    """
    require_linux()
    saves = [SaveCase(4, keep=2), SaveCase(2, keep=2, background=True)]
    trainer.control(saves[0].plan)
    if reason := trainer.lacks(saves[1].plan):
        note(f"left out: {reason}")
        saves.pop()
    with sweep(_POINTS) as point:
        for save in saves:
            for each in _failures(trainer, save):
                with point(f"{save}, {each.failure}"):
                    run = each.run()
                    reported = run.end.raised or save.step in trainer.valid_steps(run)
                    actual = "it returned, and the snapshot is not whole"
                    expect(reported, "the run's end", "an exception", actual)


@clause(
    "crash.write-error-keeps-previous",
    Level.CORE,
    source="Ignite, Checkpoint; Accelerate, save_state",
    cost="A briefly full disk destroys all checkpoints, or blocks every restart.",
    cure="Do not modify any existing file, including an index, until the new one is complete.",
)
def write_error_keeps_previous(trainer: Training) -> None:
    """After a failed save, a restart resumes from the last good checkpoint.

    The failures are those of crash.write-error-reported, in a save at a limit of 1 and of 2. The disk works
    again for the restart, which must get past its next save.
    """
    require_linux()
    trainer.require_resume()
    with sweep(_POINTS) as point:
        for save in (SaveCase(4, keep=1), SaveCase(6, keep=2)):
            for each in _failures(trainer, save):
                with point(f"{save}, {each.failure}; a restart"):
                    run = each.run()
                    # A framework may also have saved at the job's end.
                    ended = [step for step in trainer.steps_left(run) if step == save.plan.steps]
                    restart = trainer.restart(run, steps=save.step + EVERY)
                    expect_resumed(restart, run, save.previous, save.step, *ended)
