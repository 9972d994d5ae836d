"""Plans and runs that the resume clauses share: an uninterrupted run, and one that is killed and resumed."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from trainconform.backend import Plan
from trainconform.harness.expect import expect
from trainconform.scenarios.both_modes import Mode
from trainconform.scenarios.training.driver import THREE_EPOCHS, Training
from trainconform.scenarios.training.probe import RunOptions
from trainconform.scenarios.training.runs import Run, expect_resumed
from trainconform.scenarios.training.step_faults import Kill
from trainconform.scenarios.training.trajectory import Aspect, expect_same_trajectory, requiring_repeatable

PER_EPOCH = 4
# A framework that replays the first epoch's order looks right in the first epoch.
SECOND_EPOCH = range(5, 9)
EPOCH_ENDS = (4, 8)
STOP_POINTS = {Mode.EAGER: "stop points", Mode.GRAPH: "stop points in graph mode"}


def with_everything(trainer: Training, save_every: int, mode: Mode) -> Plan:
    plan = replace(THREE_EPOCHS, augment=True, save_every=save_every, graph=mode.graph)
    return trainer.with_supported(plan, shuffle=True, dropout=0.5, halve_every=3)


def uninterrupted_run(trainer: Training, plan: Plan, aspects: Aspect) -> Run:
    """Runs the plan twice without faults. The runs must agree in the aspects that will be compared."""
    first, second = (trainer.shared((plan, number), lambda: trainer.run(plan)) for number in (1, 2))
    with requiring_repeatable():
        expect_same_trajectory(second, first, aspects)
    return first


def killed_and_resumed(trainer: Training, plan: Plan, stop: int) -> tuple[Run, Run]:
    def both() -> tuple[Run, Run]:
        killed = trainer.run(plan, RunOptions(Kill(stop)))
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
    parts = [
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
        parts += [word] if getattr(plan, name) else []
    return ", ".join(parts + ([f"{plan.accumulate} batches to an update"] if plan.accumulate > 1 else []))
