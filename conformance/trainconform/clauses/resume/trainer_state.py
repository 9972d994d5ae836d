"""State beside the model and the optimizer: the loss scale, a moving average and early stopping."""

from dataclasses import replace
from itertools import pairwise

from trainconform.backend import LossScale, NotRun, Plan
from trainconform.clause import Level, clause
from trainconform.clauses.resume.restarts import (
    STOP_POINTS,
    killed_and_resumed,
    stop_points,
    sweep_with_control,
    uninterrupted_run,
)
from trainconform.harness.expect import expect_equal, require, same_bits
from trainconform.harness.verdict import as_control, note, scenario, sweep
from trainconform.scenarios.both_modes import Mode, in_both_modes
from trainconform.scenarios.training import overflows
from trainconform.scenarios.training.driver import WHOLE_BATCHES, Training
from trainconform.scenarios.training.plots import plotting
from trainconform.scenarios.training.probe import RunOptions, Update
from trainconform.scenarios.training.runs import Run
from trainconform.scenarios.training.trajectory import Aspect, expect_same_trajectory

_PATIENT = replace(WHOLE_BATCHES, steps=40, save_every=4, patience=3)
_BEST_AT_8 = RunOptions(best_step=8)


@clause(
    "resume.loss-scale",
    Level.CORE,
    source="PyTorch, GradScaler.state_dict",
    cost="Each restart loses updates while the scale falls again, or trains with gradients that underflow.",
    cure="Save the scale and its counts of good and bad steps, after the scaler's update.",
)
@in_both_modes
def loss_scale(trainer: Training, mode: Mode) -> None:
    """After a restart in float16, the loss scale at each step equals the uninterrupted run's, and the same
    steps are skipped.

    The scale grows after 3 good steps. SIGKILL after steps 4, 5 and 6, which covers each value of that count.
    Then the second and third batch of each epoch overflow, with SIGKILL after steps 4 and 6; steps are
    compared for as long as they have the same samples. Graph mode runs only the first stop of each.
    """
    scaled = replace(WHOLE_BATCHES, precision="float16", loss_scale=LossScale(initial=16), graph=mode.graph)
    trainer.control(scaled)
    trainer.require_resume(mode.graph)
    with sweep(STOP_POINTS[mode]) as point:
        for plan, stops in [(scaled, (4, 5, 6)), (replace(scaled, outliers=(4, 8)), (4, 6))]:
            with as_control("an uninterrupted run fails", see="precision.overflow-skips-step"):
                uninterrupted = uninterrupted_run(trainer, plan, Aspect.SCALE)
            overflows.require_float16(uninterrupted)
            if len({update.loss_scale for update in uninterrupted.updates}) == 1:
                raise NotRun("the loss scale never changes; see precision.overflow-skips-step")
            for stop, name in stop_points(plan, stops[:1] if mode.graph else stops):
                with point(name):
                    restart = killed_and_resumed(trainer, plan, stop)[1]
                    with plotting(restart, uninterrupted):
                        _expect_same_scaling(restart, uninterrupted)


def _expect_same_scaling(restart: Run, uninterrupted: Run) -> None:
    remaining = [each for each in uninterrupted.updates if each.done >= restart.updates[0].done]
    for found, expected in zip(pairwise(restart.updates), pairwise(remaining), strict=False):
        step = f"step {expected[0].done + 1}"
        expect_equal(found[0].loss_scale, expected[0].loss_scale, f"{step}, the loss scale")
        if restart.plan.outliers and found[0].ids != expected[0].ids:
            note("a restart reads other samples, so not all its overflows were compared")
            return
        expect_equal(_fate(*found), _fate(*expected), f"{step}, the update")


def _fate(before: Update, after: Update) -> str:
    return "skipped" if same_bits(before.weights, after.weights) else "made"


@clause(
    "resume.weight-average",
    Level.CORE,
    source="Lightning, WeightAveraging; mmengine, EMAHook",
    cost="The model that is evaluated and shipped forgets all training before the last restart.",
    cure="Save the average and its count of updates, after it has taken in the step. Resume from the "
    "trained weights, not the averaged ones.",
)
@in_both_modes
def weight_average(trainer: Training, mode: Mode) -> None:
    """After a restart, a moving average of the weights is bit-identical to the uninterrupted run's.

    The decay is 0.9. SIGKILL after steps 4, 6 and 9 (in graph mode, only 4). The weights and the average are
    compared at every step. All batches have the same values, so their order does not matter. A stop at which
    the job resumes inexactly even without an average is left out.
    """
    averaged = replace(WHOLE_BATCHES, distinct=WHOLE_BATCHES.batch_size, average=0.9, graph=mode.graph)
    aspects = Aspect.WEIGHTS | Aspect.AVERAGE
    last = uninterrupted_run(trainer, averaged, aspects).updates[-1]
    require(
        last.average and not same_bits(last.average, last.weights),
        "with Plan.average, probe.update needs an `average` that differs from the weights",
    )
    trainer.require_resume(mode.graph)

    def expect_exact(plan: Plan, stop: int) -> None:
        uninterrupted = uninterrupted_run(trainer, plan, aspects)
        expect_same_trajectory(killed_and_resumed(trainer, plan, stop)[1], uninterrupted, aspects)

    stops = [(averaged, stop) for stop in ((4,) if mode.graph else (4, 6, 9))]
    sweep_with_control(expect_exact, stops, lambda plan: replace(plan, average=None), see="resume.optimizer")


@clause(
    "resume.early-stopping",
    Level.CORE,
    source="Lightning, EarlyStopping.state_dict; Ignite, EarlyStopping.state_dict",
    cost="A job that is often preempted never stops early, or stops too soon.",
    cure="Save the best score and the count of checks since. A check that was due but not made before the "
    "save must be made after the restart.",
)
def early_stopping(trainer: Training) -> None:
    """After a restart, early stopping ends the job at the same step as in the uninterrupted run.

    The score is checked after each epoch of 4 steps, is best after the second and then worsens. The patience
    is 3. SIGKILL after steps 14 and 10 with a save every 2, and after 12 and 8 with a save every 4. A stop
    after which the job's epochs shift even without early stopping is left out.
    """
    _stopped_early(trainer)
    trainer.require_resume()

    def expect_same_end(plan: Plan, stop: int) -> None:
        uninterrupted = uninterrupted_run(trainer, plan, Aspect.NONE, _BEST_AT_8)
        restart = killed_and_resumed(trainer, plan, stop, _BEST_AT_8)[1]
        with plotting(restart, uninterrupted):
            expect_equal(restart.last_step, uninterrupted.last_step, "the last step")

    def never_stopping(plan: Plan) -> Plan:
        return replace(plan, steps=20, patience=100, epochs=5 if trainer.has_epochs() else None)

    stops = [(replace(_PATIENT, save_every=2 if stop % 4 else 4), stop) for stop in (14, 12, 10, 8)]
    sweep_with_control(expect_same_end, stops, never_stopping, see="resume.step-count")


@clause(
    "resume.stays-stopped",
    Level.STRICT,
    source="Lightning, EarlyStopping.stopped_epoch",
    cost="A job that is requeued after it has stopped early trains on, and replaces its final checkpoint.",
    cure="Ask the restored early-stopping state before the first update, not only after the next check.",
)
def stays_stopped(trainer: Training) -> None:
    """A job that has stopped early, and is started again unchanged, trains no further.

    The job is that of resume.early-stopping. The restart may redo steps that were not saved.
    """
    last = _stopped_early(trainer).last_step
    trainer.require_resume()
    with scenario(f"a job that stopped early, at step {last}, is started again"):
        run = trainer.run(_PATIENT, _BEST_AT_8)
        saved = max(trainer.steps_left(run))
        restart = trainer.restart(run, replace(_BEST_AT_8, restored_step=saved))
        with plotting(restart, run, saved):
            expect_equal(max(restart.last_step, last), last, "the last step")


def _stopped_early(trainer: Training) -> Run:
    run = uninterrupted_run(trainer, _PATIENT, Aspect.NONE, _BEST_AT_8)
    # Frameworks differ by one check in what a patience means.
    if not 16 <= run.last_step <= 24:
        raise NotRun(f"an uninterrupted run should stop early near step 20, and ends at {run.last_step}")
    return run
