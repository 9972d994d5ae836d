"""A job that is killed between steps must resume as if it had never stopped.

Every start gets the same seed, as in a training script. Each clause checks one aspect with the other features
off, so that one bug does not fail them all. Graph mode, where it matters, gets one stop point.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from trainconform.backend import Hook, NotRun, Plan
from trainconform.backend.part import absent
from trainconform.clause import Level, clause
from trainconform.clauses.resume.restarts import (
    EPOCH_ENDS,
    PER_EPOCH,
    SECOND_EPOCH,
    STOP_POINTS,
    describe_plan,
    killed_and_resumed,
    stop_points,
    uninterrupted_run,
    with_everything,
)
from trainconform.comparison import counts
from trainconform.harness.expect import brief, expect_equal, plotted, require
from trainconform.harness.verdict import Violation, note, scenario, sweep
from trainconform.scenarios.both_modes import Mode, in_both_modes
from trainconform.scenarios.training.driver import THREE_EPOCHS, Training
from trainconform.scenarios.training.plots import plotting
from trainconform.scenarios.training.probe import HookCall, RunOptions, Update
from trainconform.scenarios.training.runs import Run, expect_hook_calls, expect_resumed
from trainconform.scenarios.training.step_faults import Kill
from trainconform.scenarios.training.trajectory import Aspect, expect_same_trajectory

_SPEECH = "PaddleSpeech, StandardUpdater.state_dict"


def _three_epochs(trainer: Training, mode: Mode) -> Plan:
    """Checks that a simple restart works in this mode, and returns the plan for it."""
    trainer.require_resume(mode.graph)
    return replace(THREE_EPOCHS, graph=mode.graph)


def _sweep_stops(
    trainer: Training,
    plans: Iterable[Plan],
    stops: Sequence[int],
    aspects: Aspect,
    mode: Mode = Mode.EAGER,
) -> None:
    with sweep(STOP_POINTS[mode]) as point:
        for plan in plans:
            uninterrupted = uninterrupted_run(trainer, plan, aspects)
            for stop, name in stop_points(plan, stops[:1] if mode.graph else stops):
                with point(name):
                    expect_same_trajectory(killed_and_resumed(trainer, plan, stop)[1], uninterrupted, aspects)


@clause(
    "resume.step-count",
    Level.CORE,
    source=_SPEECH,
    cost="The job trains for the wrong number of steps, or repeats all its work.",
    cure="Restore the step and the epoch together. After an epoch's last step, that epoch is finished.",
)
def step_count(trainer: Training) -> None:
    """A job that is killed after any step, even an epoch's last, and resumed does the same total number of
    updates and epochs.

    SIGKILL after each step of the second epoch, with a step limit and with an epoch limit. A finished job is
    also restarted, both at an epoch boundary and mid-epoch, and must not train further. Starting over from
    step 0 is a violation.
    """
    trainer.require_loop()
    by_epochs = trainer.with_supported(THREE_EPOCHS, epochs=3)
    _sweep_stops(trainer, dict.fromkeys([THREE_EPOCHS, by_epochs]), SECOND_EPOCH, aspects=Aspect.NONE)
    for steps in (PER_EPOCH, PER_EPOCH + 2):
        with scenario(f"a job that finished its {steps} steps, and saved the last, is started again"):
            finished = trainer.run(replace(THREE_EPOCHS, steps=steps))
            restart = trainer.restart(finished)
            with plotting(restart, finished, steps):
                expect_equal([update.done + 1 for update in restart.updates], [], "steps that it makes")


@clause(
    "resume.learning-rate",
    Level.CORE,
    source=_SPEECH,
    cost="The schedule starts over, or shifts by one step at each restart.",
    cure="Save the scheduler's state, after it has stepped.",
)
@in_both_modes
def learning_rate(trainer: Training, mode: Mode) -> None:
    """After a restart, the learning rate at each update equals the uninterrupted run's.

    The rate halves every 3 updates. SIGKILL after each step of the second epoch (in graph mode, only the
    first).
    """
    plan = replace(_three_epochs(trainer, mode), halve_every=3)
    rates = {update.learning_rate for update in uninterrupted_run(trainer, plan, Aspect.RATE).updates}
    require(len(rates) > 1, "with Plan.halve_every, the learning rate that the probe gets never changes")
    _sweep_stops(trainer, [plan], SECOND_EPOCH, Aspect.RATE, mode)


@clause(
    "resume.optimizer",
    Level.CORE,
    source=_SPEECH,
    cost="Adam's moments restart from zero, and the loss jumps at each restart.",
    cure="Save the full optimizer state, including its step count, with the weights.",
)
@in_both_modes
def optimizer(trainer: Training, mode: Mode) -> None:
    """Without shuffling or dropout, a job resumed at an epoch boundary ends with bit-identical weights."""
    plan = trainer.with_aligned_epochs(_three_epochs(trainer, mode))
    _sweep_stops(trainer, [plan], EPOCH_ENDS, Aspect.ALL, mode)


@clause(
    "resume.triggers-once",
    Level.CORE,
    source="PaddleSpeech, IntervalTrigger",
    cost="An evaluation or a save is skipped, or done twice, just after a restart.",
    cure="Decide from the restored counters, or save each trigger's state.",
)
def triggers_once(trainer: Training) -> None:
    """Across a restart, each scheduled hook call happens exactly once.

    Hooks run every 2 iterations, every 3 and every epoch, if the loop has epochs. SIGKILL after each step of
    the second epoch. The calls before and after the restart must add up to the uninterrupted run's.
    """
    trainer.require_loop()
    trainer.require_resume()
    hooks = (Hook("every 2 iterations", 2), Hook("every 3 iterations", 3), Hook("every epoch", 1, "epoch"))
    plan = trainer.with_hooks(THREE_EPOCHS, hooks)
    expected = uninterrupted_run(trainer, plan, Aspect.NONE).all(HookCall)
    require(expected, "no hook ever called probe.fired")
    with sweep(STOP_POINTS[Mode.EAGER]) as point:
        for stop, name in stop_points(plan, SECOND_EPOCH):
            with point(name):
                killed, restart = killed_and_resumed(trainer, plan, stop)
                begin = restart.updates[0].done
                fired = [call for call in killed.all(HookCall) if call.step <= begin]
                fired += [replace(call, step=max(call.step, begin)) for call in restart.all(HookCall)]
                for hook in plan.hooks:
                    due, made = (
                        [each.step for each in calls if each.label == hook.label]
                        for calls in (expected, fired)
                    )
                    with plotted("step", counts("hook calls", hook.label, due, made), begin):
                        expect_hook_calls(fired, hook, due)


@clause(
    "resume.epoch-order",
    Level.STRICT,
    source="PaddleSpeech, StandardUpdater.new_epoch",
    cost="Each restart replays the first epochs' order.",
    cure="Derive the order from the seed and the epoch number, or save the shuffle's RNG state.",
)
def epoch_order(trainer: Training) -> None:
    """After resuming at an epoch boundary, the sample order matches the uninterrupted run's."""
    trainer.require_resume()
    plan = trainer.with_aligned_epochs(replace(THREE_EPOCHS, shuffle=True))
    order = [
        sample for update in uninterrupted_run(trainer, plan, Aspect.SAMPLES).updates for sample in update.ids
    ]
    require(
        order[: plan.samples] != list(range(plan.samples)), "with Plan.shuffle, the samples come in order"
    )
    _sweep_stops(trainer, [plan], EPOCH_ENDS, Aspect.SAMPLES)


@clause(
    "resume.data-order",
    Level.STRICT,
    source="PaddleSpeech, StandardUpdater.read_batch",
    cost="A job that is often preempted repeats some samples and never sees others.",
    cure="Save the loader's position and order. Prefetched batches do not count as read.",
)
def data_order(trainer: Training) -> None:
    """After resuming mid-epoch, no sample of that epoch is repeated or skipped.

    SIGKILL after each step of the second epoch except the last, unshuffled and shuffled. The remaining
    samples may come in any order. A loader may carry an epoch's last rows over into the next batch. If it
    pads or drops them, the dataset has whole batches.
    """
    trainer.require_resume()
    with sweep(STOP_POINTS[Mode.EAGER]) as point:
        for asked in dict.fromkeys([THREE_EPOCHS, trainer.with_supported(THREE_EPOCHS, shuffle=True)]):
            plan, uninterrupted = _with_whole_epochs(trainer, asked)
            for stop, name in stop_points(plan, SECOND_EPOCH[:-1]):
                with point(name):
                    killed, restart = killed_and_resumed(trainer, plan, stop)
                    trained = [each for each in killed.updates if each.done < restart.updates[0].done]
                    with plotting(restart, uninterrupted):
                        _expect_whole_epoch(plan, trained + restart.updates)


def _with_whole_epochs(trainer: Training, asked: Plan) -> tuple[Plan, Run]:
    """A plan whose uninterrupted run has each sample once in each epoch, and that run."""
    for plan in dict.fromkeys([asked, trainer.with_aligned_epochs(asked)]):
        run = uninterrupted_run(trainer, plan, Aspect.NONE)
        rows, size = [row for update in run.updates for row in update.ids], plan.samples
        if all(sorted(rows[start : start + size]) == list(range(size)) for start in (0, size)):
            return plan, run
    raise NotRun("the epochs of an uninterrupted run do not have each sample once; see loader.covers-epoch")


def _expect_whole_epoch(plan: Plan, updates: list[Update]) -> None:
    """Checks the second epoch. It is counted in rows, since a batch may hold rows of two epochs."""
    unseen, position = set(range(plan.samples)), 0
    for update in updates:
        rows = update.ids[max(plan.samples - position, 0) : max(2 * plan.samples - position, 0)]
        position += len(update.ids)
        if not unseen.issuperset(rows):
            expected = f"some of those still unseen in this epoch, {sorted(unseen)}"
            raise Violation(f"step {update.done + 1}, samples", expected, brief(update.ids))
        unseen -= set(rows)
    expect_equal(sorted(unseen), [], f"step {2 * PER_EPOCH}, samples that the epoch skipped")


@clause(
    "resume.random-state",
    Level.STRICT,
    source=_SPEECH,
    cost="Each restart repeats the dropout masks and augmentations of the job's first steps.",
    cure="Save each RNG's state, or derive the numbers from the step and the sample.",
)
@in_both_modes
def random_state(trainer: Training, mode: Mode) -> None:
    """After a restart, dropout and augmentation get the same random numbers as in an uninterrupted run.

    The dataset uses `random` and `numpy.random`. SIGKILL after each step of the second epoch, starting with
    the last (in graph mode, only the last).
    """
    plan = trainer.with_supported(replace(_three_epochs(trainer, mode), augment=True), dropout=0.5)
    updates = uninterrupted_run(trainer, plan, Aspect.DRAWS).updates
    if plan.dropout and updates[0].dropout_draws == updates[1].dropout_draws:
        require(mode.graph, "with Plan.dropout, the `draws` that the probe gets never change")
        raise NotRun("dropout repeats its mask; see modes.fresh-randomness")
    if updates[0].dataset_draws == updates[PER_EPOCH].dataset_draws:
        if not plan.dropout:
            note("the dataset's draws are the same in each epoch, so only dropout could be tested")
            raise absent("trainer.dropout")
        note("the dataset's draws are the same in each epoch, so only dropout is tested")
    _sweep_stops(trainer, [plan], SECOND_EPOCH[::-1], Aspect.DRAWS, mode)


@clause(
    "resume.accumulation",
    Level.STRICT,
    source="Paddle, test_dp_stage2",
    cost="After a restart, batches are grouped differently, or some are lost.",
    cure="Save the data position in batches. It cannot be derived from the update count.",
)
@in_both_modes
def accumulation(trainer: Training, mode: Mode) -> None:
    """Resuming is exact when the gradient accumulation steps do not divide the epoch.

    Three batches per update and four per epoch, without shuffling or dropout. SIGKILL after updates 2 to 5
    (in graph mode, only 3).
    """
    plan = replace(_three_epochs(trainer, mode), steps=7, accumulate=3)
    batches = len(uninterrupted_run(trainer, plan, Aspect.ALL).updates)
    require(batches > plan.steps, "with Plan.accumulate, call probe.update for each batch")
    _sweep_stops(trainer, [plan], [3] if mode.graph else range(2, 6), Aspect.ALL, mode)


@clause(
    "resume.exact-mid-epoch",
    Level.STRICT,
    source="transformers, Trainer",
    cost="Even with a deterministic dataset, the result depends on when the job was preempted.",
    cure="Restore the order, the position in it and the dropout RNG, and draw no extra numbers while "
    "restoring.",
)
def exact_mid_epoch(trainer: Training) -> None:
    """With shuffling, dropout and a schedule, but no augmentation, a job resumed mid-epoch ends with
    bit-identical weights.

    SIGKILL after each step of the second epoch except the last.
    """
    trainer.require_resume()
    plan = trainer.with_supported(THREE_EPOCHS, shuffle=True, dropout=0.5, halve_every=3)
    _sweep_stops(trainer, [plan], SECOND_EPOCH[:-1], Aspect.ALL)


@clause(
    "resume.exact",
    Level.STRICT,
    source=_SPEECH,
    cost="The result depends on when the job was preempted, so it cannot be reproduced.",
    cure="Save everything that the next step depends on. The other resume clauses show what is missing.",
)
@in_both_modes
def exact(trainer: Training, mode: Mode) -> None:
    """With shuffling, dropout, augmentation and a schedule, a job restarted three times ends with
    bit-identical weights.

    A save every 2 steps, and SIGKILL after steps 3, 4 and 7, so that unsaved steps are redone. In eager mode
    it is repeated with 2 workers and gradient accumulation.
    """
    plan = with_everything(trainer, 2, mode)
    fuller = plan if mode.graph else trainer.with_supported(plan, workers=2, accumulate=3)
    for each in dict.fromkeys([plan, fuller]):
        uninterrupted = uninterrupted_run(trainer, each, Aspect.ALL)
        run = trainer.run(each, RunOptions(Kill(3)))
        for number, (saved, stop) in enumerate([(2, 4), (4, 7), (6, None)], 1):
            with scenario(f"{describe_plan(each)}; SIGKILL after steps 3, 4 and 7; restart {number}"):
                newest = trainer.steps_left(run)[-1:]
                run = trainer.restart(run, RunOptions(Kill(stop) if stop else None))
                with plotting(run, uninterrupted, saved, *newest):
                    expect_resumed(run, uninterrupted, *dict.fromkeys([saved, *newest]))
                expect_same_trajectory(run, uninterrupted)
