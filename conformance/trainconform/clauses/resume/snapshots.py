"""What a restarted job leaves in its folder."""

import signal
from dataclasses import replace

from trainconform.backend import NotRun, Plan, Snapshot
from trainconform.clause import Level, clause
from trainconform.clauses.resume.restarts import account_for
from trainconform.comparison import counts
from trainconform.harness.expect import brief, expect, expect_equal, plotted
from trainconform.harness.verdict import as_control, note, partial, sweep
from trainconform.scenarios.training.driver import WHOLE_BATCHES, Training
from trainconform.scenarios.training.probe import RunOptions
from trainconform.scenarios.training.runs import Run
from trainconform.scenarios.training.step_faults import Kill, Terminate
from trainconform.scenarios.training.trajectory import requiring_repeatable

_PLAN = replace(WHOLE_BATCHES, steps=16, save_every=2, keep=2)
_BEST_AT_10 = RunOptions(best_step=10)
# How each job's starts end. With no signal, it finishes and is started again.
_ENDINGS = [(Kill(6),), (Kill(12),), (Kill(15),), (Kill(3), Kill(8)), (Terminate(4),), ()]


@clause(
    "resume.same-snapshots",
    Level.CORE,
    source="mmengine, CheckpointHook(save_best)",
    cost="Each restart leaves files that nothing will delete, or loses one that should have been kept.",
    cure="Restore, or rebuild from the folder, all that decides what to save and delete: the list of "
    "checkpoints, the best score and the best one's path.",
)
def same_snapshots(trainer: Training) -> None:
    """After any restart, the job ends with checkpoints of the same steps as an uninterrupted run, the best
    one included.

    16 steps, a save every 2, keep 2 and the best. The score improves until step 10. SIGKILL after step 6, 12
    or 15, or after both 3 and 8; SIGTERM after step 4, whose own checkpoint may stay; and a finished job is
    started again. One more job keeps every checkpoint. Copies such as `last` count, and names are not
    compared. A restart that ends at another step is left out.
    """
    trainer.require_resume()
    rotating = _with_the_best(trainer)
    jobs = [(rotating, kills) for kills in _ENDINGS] + [(replace(rotating, keep=None), (Kill(5), Kill(12)))]
    left_out = []
    with sweep("restarts") as point:
        for plan, kills in jobs:
            expected = _left_uninterrupted(trainer, plan)
            with point(_describe(plan, kills)):
                run, saved = _restarted(trainer, plan, kills)
                if (last := run.last_step or saved) != plan.steps:
                    left_out.append(NotRun(f"a restarted job ends at step {last}; see resume.step-count"))
                    continue
                on_signal = saved if kills and isinstance(kills[-1], Terminate) else None
                _expect_left(trainer.snapshots(run), expected, on_signal)
    account_for(left_out, len(jobs), "restarts")


def _expect_left(snapshots: list[Snapshot], expected: list[int], optional: int | None) -> None:
    steps, names = [each.step for each in snapshots], [each.path.name for each in snapshots]
    are_same = expected in (steps, [step for step in steps if step != optional])
    required = [step for step in steps if step != optional or step in expected]
    with plotted("step", counts("snapshots", "those left when the job has ended", expected, required)):
        expect(are_same, "snapshots left", brief(expected), f"{brief(steps)}: {brief(names)}")


def _with_the_best(trainer: Training) -> Plan:
    plan = trainer.with_supported(_PLAN, keep_best=True)
    try:
        _left_uninterrupted(trainer, plan)
    except NotRun as reason:
        if not plan.keep_best:
            raise
        note(f"left out: {reason}")
        partial("jobs that keep no best checkpoint")
        return _PLAN
    return plan


def _left_uninterrupted(trainer: Training, plan: Plan) -> list[int]:
    def steps_left() -> list[int]:
        return [snapshot.step for snapshot in trainer.snapshots(trainer.run(plan, _BEST_AT_10))]

    with as_control("an uninterrupted run fails", "snapshot.keeps-best" if plan.keep_best else "snapshot.*"):
        first, second = (trainer.shared((plan, "left", number), steps_left) for number in (1, 2))
    with requiring_repeatable():
        expect_equal(second, first, "snapshots left")
    return first


def _restarted(trainer: Training, plan: Plan, kills: tuple[Kill, ...]) -> tuple[Run, int]:
    """Returns the job's last start, and the newest step that was saved before it."""
    run = trainer.run(plan, replace(_BEST_AT_10, fault=kills[0] if kills else None))
    for fault in [*kills[1:], None]:
        saved = max(trainer.steps_left(run), default=0)
        run = trainer.restart(run, replace(_BEST_AT_10, fault=fault, restored_step=saved))
    return run, saved


def _describe(plan: Plan, kills: tuple[Kill, ...]) -> str:
    kept = f"keep {plan.keep or 'all'}" + (" and the best, at step 10" if plan.keep_best else "")
    ends = [
        f"{signal.Signals(kill.fatal_signals[0]).name} after step {kill.at} and a restart" for kill in kills
    ]
    return "; ".join([f"16 steps, a save every 2, {kept}", *(ends or ["it finishes and is started again"])])
