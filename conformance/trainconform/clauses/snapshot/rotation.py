"""Which snapshots a run keeps, and what they hold."""

from trainconform.backend import NotRun, Plan
from trainconform.clause import Level, clause
from trainconform.harness.expect import brief, expect, expect_equal
from trainconform.harness.verdict import scenario
from trainconform.scenarios.both_modes import Mode, in_both_modes
from trainconform.scenarios.training.driver import Training
from trainconform.scenarios.training.probe import RunOptions
from trainconform.scenarios.training.runs import Run, expect_resumed


@clause(
    "snapshot.keeps-newest",
    Level.CORE,
    source="Parakeet, test_snapshot; https://github.com/huggingface/accelerate/issues/1163",
    cost="The newest checkpoints are deleted, or old ones fill the disk.",
    cure="Sort by step number. Sorted as text, 100 comes before 99.",
)
def keeps_newest(trainer: Training) -> None:
    """With a limit of N, exactly the N newest checkpoints remain.

    1,000 steps with a save every 10 and a limit of 5; a limit of 1; and runs whose step number or save count
    gains a digit, one of them in the relative folder `./run`.
    """
    trainer.require_rotation()
    for steps, every, keep, directory in [
        (1000, 10, 5, ""),
        (6, 2, 1, ""),
        (12, 1, 2, "./run"),
        (102, 3, 3, ""),
    ]:
        with scenario(f"{steps} steps, a save every {every}, keep {keep}"):
            run = trainer.run(Plan(directory=directory, steps=steps, save_every=every, keep=keep))
            newest = list(range(every, steps + 1, every))[-keep:]
            expect_equal(trainer.steps_left(run), newest, "snapshots left")


@clause(
    "snapshot.keeps-all",
    Level.CORE,
    source="PaddleSpeech, Snapshot(max_size=-1)",
    cost="Checkpoints that the user asked to keep are deleted.",
    cure='Do not treat the value for "no limit" as a number, or replace it with a default.',
)
def keeps_all(trainer: Training) -> None:
    """With no limit, no checkpoint is deleted.

    Twelve saves, which is more than the usual default limits.
    """
    trainer.require_rotation()
    with scenario("24 steps, a save every 2, no limit"):
        run = trainer.run(Plan(steps=24, save_every=2))
        # Some frameworks also save the first weights.
        left = [step for step in trainer.steps_left(run) if step > 0]
        expect_equal(left, list(range(2, 25, 2)), "snapshots left")


@clause(
    "snapshot.keeps-best",
    Level.CORE,
    source="https://github.com/huggingface/transformers/issues/25129",
    cost="The job's best model is deleted.",
    cure="Store the best score with the checkpoints, and resolve paths before comparing them.",
)
def keeps_best(trainer: Training) -> None:
    """The best checkpoint by a metric survives rotation, the end of training and a restart with worse scores.

    The best score comes at an early step or at the last, with limits of 2 and 1, in an absolute folder and in
    `./run`. That checkpoint must keep its weights, and the others must still rotate.
    """
    trainer.require_resume()
    for steps, best, keep, directory in [(12, 4, 2, ""), (6, 2, 1, "./run"), (4, 4, 1, "./other")]:
        options = RunOptions(best_step=best)
        setting = f"a save every 2, keep {keep}, the best score at step {best}, in {directory or 'a folder'}"
        with scenario(f"{steps} steps, {setting}"):
            plan = Plan(directory=directory, steps=steps, save_every=2, keep=keep, keep_best=True)
            run = trainer.run(plan, options)
            _expect_best_kept(trainer, run, best)
        with scenario(f"{steps} steps and a restart to {steps + 8}, {setting}"):
            trainer.restart(run, options, steps=steps + 8)
            _expect_best_kept(trainer, run, best)


def _expect_best_kept(trainer: Training, run: Run, best: int) -> None:
    snapshots = trainer.snapshots(run)
    left, most = sorted({snapshot.step for snapshot in snapshots}), (run.plan.keep or 0) + 1
    expect(best in left, "snapshots left", f"step {best} among them", brief(left))
    expect(len(left) <= most, "snapshots left", f"at most {most}, with the best", brief(left))
    for snapshot in snapshots:
        if snapshot.step == best:
            trainer.expect_holds_its_step(run, snapshot)


@clause(
    "snapshot.holds-its-step",
    Level.CORE,
    source="PaddleSpeech, StandardUpdater.update",
    cost="A restart silently repeats or skips an update, or starts from the wrong weights.",
    cure="Save after both the update and the step counter's increment, and restore both.",
)
@in_both_modes
def holds_its_step(trainer: Training, mode: Mode) -> None:
    """Each checkpoint restores the state of the step that it is named after.

    Its weights must be bit-identical to the run's at that step. A restart must begin at the newest
    checkpoint's step, with its weights.
    """
    with scenario("10 steps, a save every 2, keep 5"):
        run = trainer.run(Plan(steps=10, save_every=2, keep=5, graph=mode.graph))
        snapshots = trainer.snapshots(run)
        if not snapshots:
            raise NotRun("the run left no snapshot; see snapshot.keeps-newest")
        for snapshot in snapshots:
            trainer.expect_holds_its_step(run, snapshot)
    with scenario("10 steps, a save every 2, keep 5, and a restart to 14"):
        expect_resumed(trainer.restart(run, steps=14), run, snapshots[-1].step)
