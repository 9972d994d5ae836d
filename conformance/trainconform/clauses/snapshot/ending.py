"""What is on disk when a job ends: at its limit, or with weights that are no longer finite."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from trainconform.backend import Arrays, NotRun, Plan, Snapshot
from trainconform.clause import Level, clause
from trainconform.harness.expect import brief, expect, require
from trainconform.harness.verdict import Violation, note, scenario
from trainconform.scenarios.training.driver import Training
from trainconform.scenarios.training.probe import RunOptions


@clause(
    "snapshot.saves-at-end",
    Level.STRICT,
    source="transformers, DefaultFlowCallback.on_step_end",
    cost="The final model is never saved, and a job shorter than the save interval leaves nothing.",
    cure="When the loop ends, save the last step unless it has just been saved.",
)
def saves_at_end(trainer: Training) -> None:
    """When training ends between two saves, the last step is saved.

    The run ends at an epoch limit (if the framework has one), at a step limit in mid-epoch, and before its
    first save. The checkpoint must have the final weights.
    """
    trainer.require_loop()
    by_epochs = Plan(epochs=2, save_every=5, keep=3)
    plans = [Plan(steps=7, save_every=5, keep=3), Plan(steps=3, save_every=5, keep=3)]
    for plan in plans if trainer.lacks(by_epochs) else [by_epochs, *plans]:
        limit = f"{plan.epochs} epochs of 6 steps" if plan.epochs else f"{plan.steps} steps"
        with scenario(f"{limit}, a save every 5"):
            run = trainer.run(plan)
            last = run.last_step
            found = [snapshot for snapshot in trainer.snapshots(run) if snapshot.step == last]
            expect(found, "snapshots left", f"step {last} among them", brief(trainer.steps_left(run)))
            trainer.expect_holds_its_step(run, found[0])


@clause(
    "snapshot.keeps-last-good",
    Level.STRICT,
    source="pytorch-pfn-extras, FailOnNonNumber",
    cost="After one bad batch, rotation replaces every usable checkpoint.",
    cure="Check the weights before each save. If they are not finite, fail without saving.",
)
def keeps_last_good(trainer: Training) -> None:
    """After the weights become NaN or infinite, a checkpoint with finite weights remains.

    One sample has a NaN target in a step between two saves; then an infinite target in a step that is saved,
    with a limit of 1. Asynchronous saves and saves on failure are tested where supported. The job may stop,
    skip the batch or continue. A checkpoint of the initial weights does not count.
    """
    plan = Plan(steps=16, samples=64, save_every=2, keep=2)
    cases = [(plan, 5, "nan", "keep 2"), (replace(plan, keep=1), 6, "inf", "keep 1")]
    for name, label in [("background", "background saves"), ("save_on_error", "a save on failure")]:
        if not trainer.lacks(other := replace(plan, keep=1, **{name: True})):  # type: ignore[arg-type]
            cases.append((other, 5, "nan", f"keep 1, {label}"))
    for intact, step, target, setting in cases:
        with scenario(f"16 steps, a save every 2, {setting}; a target of {target} in step {step}"):
            sample = (step - 1) * intact.batch_size
            run = trainer.run(replace(intact, bad_target=(sample, target)), RunOptions(may_raise=True))
            met = next((update.done + 1 for update in run.updates if sample in update.ids), None)
            require(met, f"the run never read the bad sample; it raised {run.end.raised or 'nothing'}")
            if met != step:
                raise NotRun(f"unshuffled data came in another order: the bad sample was in step {met}")
            if run.end.weights is not None and _is_finite(run.end.weights):
                note("the weights stayed finite")
            left = [snapshot for snapshot in trainer.snapshots(run) if snapshot.step > 0]
            if not any(_loads_finite(trainer, snapshot) for snapshot in left):
                steps = brief(sorted({snapshot.step for snapshot in left}))
                raise Violation("snapshots left", "one with finite weights", f"none, among {steps}")


def _loads_finite(trainer: Training, snapshot: Snapshot) -> bool:
    with suppress(Violation):
        return _is_finite(trainer.weights(snapshot))
    return False


def _is_finite(weights: Arrays) -> bool:
    return all(np.isfinite(array).all() for array in weights.values())
