"""A job that is killed while a background writer saves, and training goes on."""

from trainconform.backend import NotRun
from trainconform.clause import Level, clause
from trainconform.clauses.crash.save_faults import RecordHeldSave
from trainconform.clauses.crash.saves import (
    CrashState,
    Point,
    crash_states,
    record,
    require_continued,
    resumed_plan,
)
from trainconform.faults.history import History
from trainconform.faults.state import is_under, resolve, restore
from trainconform.harness.verdict import has_gone_on, scenario, sweep
from trainconform.scenarios.training.driver import Training
from trainconform.scenarios.training.runs import Run, expect_resumed
from trainconform.scenarios.training.save_cases import EVERY, SaveCase, require_all_writes_seen, require_linux

_SAVE = SaveCase(4, keep=1, background=True)
_STEPS = _SAVE.step + EVERY + 1


@clause(
    "crash.kill-during-background-save",
    Level.CORE,
    source="Orbax, CheckpointManager",
    cost="A preempted job loses its only complete checkpoint, or goes back to an older one.",
    cure="Run one save at a time. Let the writer itself update any pointer and delete the old checkpoint, "
    "once the new one is complete.",
)
def kill_during_background_save(trainer: Training) -> None:
    """A job killed at any point in an asynchronous save restarts without manual repair, from the last
    completed save or a later one.

    With a limit of 1, the writer is paused until training waits for it, so the next save falls due meanwhile.
    If training goes past that save too, this is repeated with the writer paused just before its first rename.
    The kill points are those of crash.kill-during-save, in all threads and forks. A save counts as completed
    once its files are written and a restart has resumed from it. The result is `not-run` if nothing was
    paused.
    """
    require_linux()
    trainer.control(_SAVE.plan)
    trainer.require_resume()
    with sweep("kill points") as point:
        held = _try_kills(trainer, point, at_rename=False)
        if not held[0]:
            raise NotRun("the save could not be made to overlap training: it has no thread or fork to pause")
        if held[-1]:
            _try_kills(trainer, point, at_rename=True)


def _try_kills(trainer: Training, point: Point, at_rename: bool) -> list[bool]:
    """Returns whether the writer was held, at each step after the save."""
    earlier, plan = resumed_plan(trainer, _SAVE, _STEPS)
    case = f"{_SAVE}, whose writer is held {'before its first rename' if at_rename else 'as it starts'}"
    with scenario(case):
        run, recorded = record(
            trainer, plan, RecordHeldSave(_SAVE.step - 1, whole_run=True, at_rename=at_rename)
        )
    require_continued(earlier, run)
    history, held = recorded.history, run.fault_reports[:-1]
    require_all_writes_seen(history)
    if at_rename and not held[0]:
        return held
    restore(history.state_after(recorded.step_marks[_SAVE.step]), run.folder)
    # What was paused may have been some other thread.
    held[0] &= _SAVE.step not in trainer.valid_steps(run)
    completed = newest = _SAVE.previous
    for state in crash_states(history, recorded.mark):
        with point(f"{case}, {state.point}; a restart"):
            restore(state.files, run.folder)
            steps = [step for step in (*range(0, _STEPS, EVERY), _STEPS) if step >= completed]
            step = expect_resumed(trainer.restart(run, steps=_STEPS + 1), run, *steps)
            newest = max(newest, step)
            if step > completed and _is_written(trainer, run, history, state, step):
                completed = step
    if newest == _SAVE.previous and not has_gone_on():
        raise NotRun("no background save was completed by the run's end; see snapshot.async-isolated")
    return held


def _is_written(trainer: Training, run: Run, history: History, state: CrashState, step: int) -> bool:
    """Whether some snapshot of that step gets no further file or byte."""
    restore(state.files, run.folder)
    later = history.operations[state.index + (not state.mid_write) :]
    names = {name for operation in later for name, entry in operation.changes.items() if entry}
    for snapshot in trainer.snapshots(run):
        path = resolve(state.files, str(snapshot.path.relative_to(run.folder)), run.folder)[0]
        if snapshot.step == step and path and not any(is_under(name, path) for name in names):
            return True
    return False
