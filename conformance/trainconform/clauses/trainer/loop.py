"""The training loop: when it stops, when it calls hooks, and what it does when a step fails."""

from trainconform.backend import Hook, Plan
from trainconform.clause import Level, clause
from trainconform.harness.expect import brief, expect, expect_equal, require
from trainconform.harness.verdict import note, scenario
from trainconform.scenarios.training.driver import Training
from trainconform.scenarios.training.probe import Cleanup, HookCall, RunOptions
from trainconform.scenarios.training.runs import expect_hook_calls
from trainconform.scenarios.training.step_faults import FailStep


@clause(
    "trainer.stops-at-limit",
    Level.CORE,
    source="Parakeet, test_snapshot",
    cost="The job trains for the wrong number of steps, or never ends.",
    cure="Check the limit before each update, and never ask an iterator for its length.",
)
def stops_at_limit(trainer: Training) -> None:
    """A run does exactly the requested number of iterations or epochs, even on an infinite iterator.

    Limits of 1 step, one epoch's steps, and a step in the second epoch; 3 epochs with a short last batch; an
    iterator with no length. Limits that the adapter does not support are skipped with a note.
    """
    trainer.require_loop()
    cases = [
        ("a limit of 1 step", Plan(steps=1), 1),
        ("a limit of 6 steps, 6 to an epoch", Plan(steps=6), 6),
        ("a limit of 8 steps, 6 to an epoch", Plan(steps=8), 8),
        ("a limit of 3 epochs of 10 samples in batches of 4", Plan(epochs=3, samples=10), 9),
        ("a limit of 7 steps on an endless iterator", Plan(steps=7, endless=True), 7),
    ]
    for setting, plan, expected in cases:
        if lacking := trainer.lacks(plan):
            note(f"not tried: {setting} ({lacking})")
            continue
        with scenario(setting):
            plan = trainer.with_aligned_epochs(plan) if plan.epochs else plan
            run = trainer.run_without_control(plan)
            expect(
                not run.end.runaway, "updates made", str(expected), "it went on until the suite stopped it"
            )
            expect_equal(len(run.updates), expected, "updates made")


@clause(
    "trainer.trigger-interval",
    Level.CORE,
    source="PaddleSpeech, IntervalTrigger",
    cost="A save, an evaluation or a log line is skipped.",
    cure="Compare with the count from before the update. A trigger that takes its first check as the "
    "baseline cannot fire at that check.",
)
def trigger_interval(trainer: Training) -> None:
    """A hook with period p fires after p, 2p, ... iterations or epochs, including for p = 1.

    Periods of 5, 3 and 1 iterations, and of 2 and 1 epochs, in a run that ends one step after its fourth
    epoch. A loop with no epochs is graded on the rest.
    """
    trainer.require_loop()
    per_epoch = 6
    hooks = (
        *(Hook(f"every {period} iterations", period) for period in (5, 3)),
        Hook("every 2 epochs", 2, "epoch"),
        Hook("every epoch", 1, "epoch"),
        Hook("every iteration"),
    )
    plan = trainer.with_hooks(Plan(steps=25), hooks)
    with scenario(f"25 steps, {per_epoch} to an epoch"):
        calls = trainer.run(plan).all(HookCall)
        require(calls, "no hook ever called probe.fired")
        for hook in plan.hooks:
            period = hook.period * (per_epoch if hook.unit == "epoch" else 1)
            expect_hook_calls(calls, hook, list(range(period, 26, period)))


@clause(
    "trainer.cleans-up-on-error",
    Level.CORE,
    source="PaddleSpeech, Trainer.run",
    cost="A failed job looks finished, or leaves its logs and writers open.",
    cure="Call error hooks in `except` and finalizers in `finally`, and re-raise the step's exception.",
)
def cleans_up_on_error(trainer: Training) -> None:
    """An exception in a step reaches the caller after the error hooks and finalizers have run.

    The fourth step raises. The exception may be wrapped in another.
    """
    trainer.require_loop()
    plan = Plan(steps=6, cleanup=True)
    require(
        Cleanup("finalizer") in trainer.control(plan).events,
        "an uninterrupted run never called probe.on_finalize",
    )
    with scenario("the fourth of 6 steps raises a RuntimeError"):
        run = trainer.run(plan, RunOptions(FailStep(3)))
        got = run.end.raised or "no exception"
        expect(run.end.raised_the_failure, "what the caller gets", "the step's exception", got)
        called = [cleanup.kind for cleanup in run.all(Cleanup)]
        both = {"error hook", "finalizer"} <= set(called)
        expect(both, "what ran after the failure", "the error hook and the finalizer", brief(called))


@clause(
    "trainer.extension-order",
    Level.PADDLE,
    source="PaddleSpeech, Trainer.extend",
    cost="A save or a logger runs before the evaluator whose results it needs.",
    cure="Use a stable sort by priority, and never replace an extension that has the same name.",
)
def extension_order(trainer: Training) -> None:
    """Extensions run in order of priority, highest first, and then of registration. Duplicate names get the
    suffixes `_1`, `_2`, ...
    """
    trainer.require_loop()
    hooks = (
        Hook("low", 2, priority=-100, name="log"),
        Hook("first tie", 2, priority=100, name="log"),
        Hook("high", 2, priority=300, name="validate"),
        Hook("second tie", 2, priority=100, name="draw"),
        Hook("third tie", 2, priority=100, name="log"),
    )
    with scenario("five extensions with priorities -100, 100, 300, 100, 100; three are named `log`"):
        calls = trainer.run(Plan(steps=2, hooks=hooks)).all(HookCall)
        require(calls, "no hook ever called probe.fired")
        order = ["high", "first tie", "second tie", "third tie", "low"]
        expect_equal([call.label for call in calls], order, "order of calls")
        names = ["validate", "log_1", "draw", "log_2", "log"]
        expect_equal([call.name for call in calls], names, "their names")
