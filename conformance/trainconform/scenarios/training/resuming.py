"""Kills a job between steps, starts it again, and compares its trajectory with an uninterrupted run's."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from trainconform.backend import NotRun, Plan
from trainconform.harness.expect import expect, expect_equal, expect_same_bits
from trainconform.harness.verdict import Violation, note
from trainconform.scenarios.mode_axis import Mode
from trainconform.scenarios.training.driver import Training
from trainconform.scenarios.training.probe import Script, Update
from trainconform.scenarios.training.runs import Run, expect_resumed
from trainconform.scenarios.training.step_faults import Kill
from trainconform.scenarios.training.trajectory import plotting

PER_EPOCH = 4
THREE_EPOCHS = Plan(steps=12, samples=14, save_every=1, keep=2)
"""Each epoch's last batch is short."""
# A framework that replays the first epoch's order looks right in the first epoch.
SECOND_EPOCH = range(5, 9)
EPOCH_ENDS = (4, 8)
STOP_POINTS = {Mode.EAGER: "stop points", Mode.GRAPH: "stop points in graph mode"}

SAMPLES, RATE, DRAWS, WEIGHTS = "samples", "learning rate", "random draws", "weights"
EVERYTHING = (SAMPLES, RATE, DRAWS, WEIGHTS)
_INPUTS: list[tuple[str, str, Callable[[Update], object]]] = [
    (SAMPLES, "samples", lambda update: update.ids),
    (RATE, "learning rate", lambda update: update.learning_rate),
    (DRAWS, "the dataset's random draws", lambda update: update.dataset_draws),
    (DRAWS, "dropout's random draws", lambda update: update.dropout_draws),
]


def with_all_offered(trainer: Training, plan: Plan, **features: Any) -> Plan:
    """The plan with each of the features that the adapter supports, and a note on the rest."""
    trainer.control(plan)
    for name, value in features.items():
        if reason := trainer.lacks(replace(plan, **{name: value})):
            note(f"left out: {reason}")
        else:
            plan = replace(plan, **{name: value})
    return plan


def with_everything(trainer: Training, save_every: int, mode: Mode) -> Plan:
    plan = replace(THREE_EPOCHS, augment=True, save_every=save_every, graph=mode.graph)
    return with_all_offered(trainer, plan, shuffle=True, dropout=0.5, halve_every=3)


def straight_run(trainer: Training, plan: Plan, aspects: Sequence[str]) -> Run:
    """A run that never stops. A second one must agree with it in the aspects that will be compared."""
    first, second = (trainer.shared((plan, number), lambda: trainer.run(plan)) for number in (1, 2))
    try:
        expect_same_trajectory(second, first, aspects)
    except Violation as violation:
        raise NotRun(
            f"two uninterrupted runs disagree ({violation.subject}), so nothing can be compared"
        ) from None
    return first


def killed_and_resumed(trainer: Training, plan: Plan, stop: int) -> tuple[Run, Run]:
    def both() -> tuple[Run, Run]:
        killed = trainer.run(plan, Script(Kill(stop)))
        newest = trainer.steps_left(killed)[-1:]
        expect(newest, "snapshots left by the kill", f"step {stop} among them", "none")
        restart = trainer.restart(killed)
        # A framework that saves in the background may be one save behind.
        expect_resumed(restart, killed, *dict.fromkeys([stop, *newest]))
        return killed, restart

    return trainer.shared((plan, "killed at", stop), both)


def stop_points(plan: Plan, stops: Iterable[int]) -> Iterator[tuple[int, str]]:
    """Each stop, with its scenario's name."""
    for stop in stops:
        yield stop, f"{describe_plan(plan)}; SIGKILL after step {stop}, which was saved; a restart"


def describe_plan(plan: Plan) -> str:
    words = [
        f"{plan.epochs} epochs" if plan.epochs else f"{plan.steps} steps",
        f"{PER_EPOCH} batches to an epoch",
    ]
    for name, word in [
        ("shuffle", "shuffled"),
        ("dropout", "dropout"),
        ("augment", "augmentation"),
        ("halve_every", f"the rate halves every {plan.halve_every}"),
        ("workers", f"{plan.workers} workers"),
    ]:
        words += [word] if getattr(plan, name) else []
    return ", ".join(words + ([f"{plan.accumulate} batches to an update"] if plan.accumulate > 1 else []))


def expect_same_trajectory(restart: Run, straight: Run, aspects: Sequence[str] = EVERYTHING) -> None:
    """Names the first step that differs, and what differed first in it."""
    with plotting(restart, straight):
        _compare_trajectories(restart, straight, aspects)


def _compare_trajectories(restart: Run, straight: Run, aspects: Sequence[str]) -> None:
    begin = restart.updates[0].done if restart.updates else 0
    due = [update for update in straight.updates if update.done >= begin]
    for found, expected in zip(restart.updates, due, strict=False):
        if found.done != expected.done:
            raise Violation(
                f"step {expected.done + 1}, the count of updates", str(expected.done), str(found.done)
            )
        if WEIGHTS in aspects:
            expect_same_bits(found.weights, expected.weights, f"step {found.done}, weights")
        for aspect, name, value in _INPUTS:
            if aspect in aspects:
                expect_equal(value(found), value(expected), f"step {found.done + 1}, {name}")
    if restart.end.killed or restart.end.raised:
        return
    last = straight.updates[-1].done + 1
    if len(restart.updates) != len(due):
        ended = f"step {restart.updates[-1].done + 1}" if restart.updates else "no update"
        raise Violation("the last step", f"step {last}", ended)
    if WEIGHTS in aspects:
        expect_same_bits(restart.end.weights or {}, straight.end.weights or {}, f"step {last}, weights")
