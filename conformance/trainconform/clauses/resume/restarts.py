"""Plans and runs that the resume clauses share: an uninterrupted run, and one that is killed and resumed."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from trainconform.backend import NotRun, Plan
from trainconform.harness.expect import expect
from trainconform.harness.verdict import Violation, as_control, note, partial, sweep
from trainconform.scenarios.both_modes import Mode
from trainconform.scenarios.training.driver import THREE_EPOCHS, Training
from trainconform.scenarios.training.plots import plotting
from trainconform.scenarios.training.probe import RunOptions
from trainconform.scenarios.training.runs import Run, expect_resumed
from trainconform.scenarios.training.step_faults import Kill
from trainconform.scenarios.training.trajectory import Aspect, expect_same_trajectory, requiring_repeatable

PER_EPOCH = 4
# A framework that replays the first epoch's order looks right in the first epoch.
SECOND_EPOCH = range(5, 9)
EPOCH_ENDS = (4, 8)
STOP_POINTS = {Mode.EAGER: "stop points", Mode.GRAPH: "stop points in graph mode"}
_DEFAULT = RunOptions()


def with_everything(trainer: Training, save_every: int, mode: Mode) -> Plan:
    plan = replace(THREE_EPOCHS, augment=True, save_every=save_every, graph=mode.graph)
    return trainer.with_supported(plan, shuffle=True, dropout=0.5, halve_every=3)


def uninterrupted_run(trainer: Training, plan: Plan, aspects: Aspect, scores: RunOptions = _DEFAULT) -> Run:
    """Runs the plan twice without faults. The runs must agree in the aspects that will be compared."""
    first, second = (trainer.shared((plan, scores, n), lambda: trainer.run(plan, scores)) for n in (1, 2))
    with requiring_repeatable():
        expect_same_trajectory(second, first, aspects)
    return first


def killed_and_resumed(
    trainer: Training, plan: Plan, stop: int, scores: RunOptions = _DEFAULT
) -> tuple[Run, Run]:
    def both() -> tuple[Run, Run]:
        killed = trainer.run(plan, replace(scores, fault=Kill(stop)))
        newest = trainer.steps_left(killed)[-1:]
        expect(newest, "snapshots left by the kill", f"step {stop} among them", "none")
        restart = trainer.restart(killed, replace(scores, restored_step=newest[0]))
        # A framework that saves in the background may be one save behind.
        with plotting(restart, uninterrupted_run(trainer, plan, Aspect.NONE, scores), stop, *newest):
            expect_resumed(restart, killed, *dict.fromkeys([stop, *newest]))
        return killed, restart

    return trainer.shared((plan, scores, "killed at", stop), both)


def sweep_with_control(
    check: Callable[[Plan, int], None],
    stops: Sequence[tuple[Plan, int]],
    control_of: Callable[[Plan], Plan],
    see: str,
) -> None:
    """Checks each plan at its stop. A failure is left out if the plan's control fails there too."""
    left_out = []
    with sweep(STOP_POINTS[Mode.GRAPH if stops[0][0].graph else Mode.EAGER]) as point:
        for plan, stop in stops:
            try:
                with point(_describe_stop(plan, stop)):
                    try:
                        check(plan, stop)
                    except Violation:
                        with as_control(f"a plainer job also goes wrong after step {stop}", see):
                            check(control_of(plan), stop)
                        raise
            except NotRun as reason:
                left_out.append(reason)
    account_for(left_out, len(stops), "stop points")


def account_for(left_out: Sequence[NotRun], total: int, what: str) -> None:
    """The verdict is partial if some cases were left out, and there is none if all were."""
    if len(left_out) == total:
        raise left_out[0]
    if left_out:
        note(f"left out: {left_out[0]}")
        partial(f"{total - len(left_out)} of {total} {what}")


def stop_points(plan: Plan, stops: Iterable[int]) -> Iterator[tuple[int, str]]:
    """Each stop, with its scenario's name."""
    for stop in stops:
        yield stop, _describe_stop(plan, stop)


def _describe_stop(plan: Plan, stop: int) -> str:
    return f"{describe_plan(plan)}; SIGKILL after step {stop}, which was saved; a restart"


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
        ("precision", str(plan.precision)),
        ("outliers", "overflows"),
        ("average", "a moving average"),
        ("patience", f"a patience of {plan.patience}"),
        ("workers", f"{plan.workers} workers"),
    ]:
        parts += [word] if getattr(plan, name) else []
    return ", ".join(parts + ([f"{plan.accumulate} batches to an update"] if plan.accumulate > 1 else []))
