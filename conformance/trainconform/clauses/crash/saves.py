"""Records one save of an adapter's job, and derives the folder states that a kill can leave."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from trainconform.backend import NotRun, Plan
from trainconform.clauses.crash.save_faults import KillAtByte, RecordSave, SaveRecording
from trainconform.faults import kills
from trainconform.faults.history import TEMPORARY, History
from trainconform.faults.kills import KillPoint
from trainconform.faults.state import FolderState, files_under, key_of, restore, take
from trainconform.faults.versions import versions_of
from trainconform.harness.expect import require
from trainconform.harness.verdict import Violation, as_control, incomplete, note, partial
from trainconform.scenarios.training.driver import Training
from trainconform.scenarios.training.probe import RunOptions
from trainconform.scenarios.training.runs import Run, expect_resumed
from trainconform.scenarios.training.save_cases import (
    SaveCase,
    require_all_writes_seen,
)

Point = Callable[[str], AbstractContextManager[None]]
"""What a `sweep` gives."""


@dataclass(frozen=True)
class CrashState:
    point: str
    """Where the kill landed, such as "killed after `delete step-2`"."""
    files: FolderState
    mid_write: bool = False
    finished: bool = False
    """The save had completed."""
    index: int = -1
    """The last operation that has begun."""


@dataclass(frozen=True)
class StableNames:
    """A `Pattern` that keeps the file names that two runs share, and treats all others as one name."""

    names: frozenset[str]

    @classmethod
    def of(cls, *histories: History) -> "StableNames":
        names = [{name for each in run.operations for name in (each.name, each.source)} for run in histories]
        return cls(frozenset(set.intersection(*names)))

    def __call__(self, name: str) -> str:
        return name if name in self.names else "*"


def have_same_operations(first: History, second: History) -> bool:
    """Whether both were seen in full, moved nothing in from elsewhere, and did the same things to each file.

    In which order and how often may differ, as it does from run to run where threads batch their writes.
    """
    sources = [each.source for run in (first, second) for each in run.operations]
    if first.partial or second.partial or any(each.startswith(("/", TEMPORARY)) for each in sources):
        return False
    stable = StableNames.of(first, second)
    ours, theirs = (
        {(each.kind, stable(each.name), stable(each.source), each.error) for each in run.operations}
        for run in (first, second)
    )
    return ours == theirs


@contextmanager
def unless_syncs_are_hidden(history: History) -> Iterator[None]:
    """A violation in here rests on a sync that was not seen."""
    try:
        yield
    except Violation:
        if history.uses_async_io:
            raise NotRun("the job uses io_uring or Linux AIO, whose syncs the suite cannot see") from None
        raise


def record(trainer: Training, plan: Plan, fault: RecordSave) -> tuple[Run, SaveRecording]:
    run = trainer.run(plan, RunOptions(replace(fault, store=trainer.store)))
    recorded: SaveRecording = run.fault_reports[-1]
    if recorded.history.partial:
        partial("most file operations of native code were not reached")
        incomplete(recorded.history.partial)
    return run, recorded


def resumed_plan(trainer: Training, save: SaveCase, steps: int) -> tuple[Run, Plan]:
    """A finished run that ends with the save before that one, and the plan that goes on from it.

    In a background job, that is the one way to know that the earlier save is over.
    """
    with as_control("a run fails even without a fault", see="snapshot.holds-its-step"):
        earlier = trainer.run(replace(save.plan, steps=save.previous))
    return earlier, replace(earlier.plan, resume=True, steps=steps)


def require_continued(earlier: Run, run: Run) -> None:
    with as_control("a restart fails even without a fault", see="snapshot.holds-its-step"):
        expect_resumed(run, earlier, earlier.plan.steps)


def kill_points(
    trainer: Training, plan: Plan, step: int, other_filesystem: bool = False
) -> tuple[Run, list[CrashState]]:
    """Runs the plan, and returns each folder state that a kill in the save at `step` can leave."""
    plan = replace(plan, directory=plan.directory or trainer.new_directory())
    start = take(Path(plan.directory))
    fault = RecordSave(step - 1, one_step=True, other_filesystem=other_filesystem)
    run, recorded = record(trainer, plan, fault)
    history = recorded.history
    require_all_writes_seen(history)
    states = crash_states(history)
    require(
        states[1:],
        f"the fault never fired: no file changed between the starts of steps {step} and {step + 1}",
    )
    states[-1] = replace(states[-1], finished=_is_over(trainer, run, history.end, step))
    if history.partial:
        states += _kills_by_size_limit(trainer, run, step, start, sizes_to_cut_at(history.start, history.end))
    return run, states


def crash_states(history: History, mark: int = -1) -> list[CrashState]:
    """After each operation from `mark` on, and at the first, a middle and the last byte of each file."""
    points = [KillPoint(mark), *kills.after_each_change(history, mark + 1, len(history.operations) - 1)]
    points += [
        point for each in versions_of(history) for point in kills.inside_writes(history, each).values()
    ]
    points = kills.in_order(point for point in points if point.order >= KillPoint(mark).order)
    if any(point.reversed_in(history) for point in points) and not history.partial:
        note("a memory map is assumed to be written from start to end")
    states: dict[object, CrashState] = {}
    for point in points:
        files = point.state_in(history)
        where = f"killed {point.where_in(history)}"
        key = "last" if point is points[-1] else key_of(files)
        states.setdefault(key, CrashState(where, files, point.cut is not None, index=point.index))
    return list(states.values())


def _is_over(trainer: Training, run: Run, seen: FolderState, step: int) -> bool:
    """Whether the save had completed in this state."""
    left, end = trainer.steps_left(run), take(run.folder)
    if step in left:
        return seen == end or _holds_snapshot(trainer, run, seen, step)
    if step + 1 in left:
        # A final save has since rotated this snapshot away.
        restore(seen, run.folder)
        is_complete = step in trainer.valid_steps(run)
        restore(end, run.folder)
        return is_complete
    raise NotRun(f"the run left no snapshot of step {step}; see snapshot.keeps-newest")


def _holds_snapshot(trainer: Training, run: Run, seen: FolderState, step: int) -> bool:
    path = next(each.path for each in trainer.snapshots(run) if each.step == step).relative_to(run.folder)
    return files_under(seen, path) == files_under(take(run.folder), path)


def sizes_to_cut_at(before: FolderState, after: FolderState) -> list[int]:
    """The first, a middle and nearly the last byte of the largest new file, whose size may vary a little."""
    largest = max(entry.size for name, entry in after.items() if before.get(name) != entry)
    return [1, largest // 2, largest - 1 - largest // 50]


def _kills_by_size_limit(
    trainer: Training, recorded: Run, step: int, start: FolderState, sizes: list[int]
) -> Iterator[CrashState]:
    for size in sizes:
        restore(start, recorded.folder)
        run = trainer.run(recorded.plan, RunOptions(KillAtByte(step - 1, size)))
        require(run.end.killed, f"the fault never fired: no file grew past {size} bytes")
        if not run.repeats(recorded):
            partial("writes by native code were not truncated, because two uninterrupted runs disagree")
            return
        yield CrashState(f"killed as a file grew past {size} bytes", take(run.folder), mid_write=True)
