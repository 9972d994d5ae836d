"""Studies one save of an adapter's job: the states that a kill can leave, and the writes that can fail."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from trainconform.backend import NotRun, Plan
from trainconform.faults import kills
from trainconform.faults.history import History, Kind
from trainconform.faults.kills import KillPoint
from trainconform.faults.state import FolderState, files_under, key_of, restore, take
from trainconform.faults.versions import versions_of
from trainconform.faults.write_faults import FullDisk, Trigger, WriteFault, can_fail, ways_to_fail
from trainconform.harness.verdict import Violation, incomplete, note, partial
from trainconform.scenarios.expect import require
from trainconform.scenarios.mishaps import Mishap
from trainconform.scenarios.probe import Script
from trainconform.scenarios.runs import Run
from trainconform.scenarios.save_mishaps import (
    MISSED,
    FillDisk,
    KillAtByte,
    LockFolder,
    Record,
    Recorded,
    RecordFailure,
)
from trainconform.scenarios.training import Training

EVERY = 2
_TRIES_TO_HIT = 2
_OPENS = (Kind.CREATE, Kind.APPEND, Kind.UPDATE)


@dataclass(frozen=True)
class Save:
    """The save at `step`, in a job that saves every 2 steps and ends one step later."""

    step: int
    keep: int
    background: bool = False

    @property
    def plan(self) -> Plan:
        return Plan(steps=self.step + 1, save_every=EVERY, keep=self.keep, background=self.background)

    @property
    def previous(self) -> int:
        return self.step - EVERY

    def __str__(self) -> str:
        kind = "background save" if self.background else "save"
        return f"a save every {EVERY}, keep {self.keep}; in the {kind} at step {self.step}"


@dataclass(frozen=True)
class CrashState:
    point: str
    """Where the kill landed, such as "killed after `delete step-2`"."""
    files: FolderState
    mid_write: bool = False
    finished: bool = False
    """The save was over."""


def require_linux() -> None:
    if sys.platform != "linux":
        raise NotRun("faults are injected only on Linux")


def require_sight(history: History) -> None:
    if history.blind_spots:
        raise NotRun(f"not every write can be seen: {history.blind_spots[0]}")


def _record(trainer: Training, plan: Plan, mishap: Record) -> tuple[Run, Recorded]:
    run = trainer.run(plan, Script(mishap))
    recorded: Recorded = run.struck[0]
    if recorded.history.partial:
        partial("most file operations of native code were not reached")
        incomplete(recorded.history.partial)
    return run, recorded


def record_whole_run(trainer: Training, plan: Plan, mark: int) -> tuple[Run, Recorded]:
    return _record(trainer, plan, Record(mark, whole_run=True))


def kill_points(
    trainer: Training, plan: Plan, step: int, far_temporary_folder: bool = False
) -> tuple[Run, list[CrashState]]:
    """A run of the plan, and each state that a kill in its save at `step` can leave of its folder."""
    plan = replace(plan, directory=plan.directory or trainer.new_directory())
    start = take(Path(plan.directory))
    mishap = Record(step - 1, one_step=True, far_temporary_folder=far_temporary_folder)
    run, recorded = _record(trainer, plan, mishap)
    history = recorded.history
    require_sight(history)
    states = _crash_states(history)
    require(
        states[1:], f"the fault never fired: no file changed between the tops of steps {step} and {step + 1}"
    )
    if step not in trainer.steps_left(run):
        raise NotRun(f"the run left no snapshot of step {step}; see snapshot.keeps-newest")
    # It may still have been under way, or the job's end may have written more.
    is_over = history.end == take(run.folder) or _holds_snapshot(trainer, run, history.end, step)
    states[-1] = replace(states[-1], finished=is_over)
    if history.partial:
        states += _kills_by_size_limit(
            trainer, run, step, start, _sizes_to_cut_at(history.start, history.end)
        )
    return run, states


def _crash_states(history: History) -> list[CrashState]:
    """After each operation, and at the first, a middle and the last byte of each written file."""
    points = [KillPoint(-1), *kills.after_each_change(history, 0, len(history.operations) - 1)]
    points += [
        point for each in versions_of(history) for point in kills.inside_writes(history, each).values()
    ]
    points = kills.in_order(points)
    if any(point.twin_in(history) for point in points) and not history.partial:
        note("stores to a memory map are taken to go from its start to its end")
    states: dict[object, CrashState] = {}
    for point in points:
        files = point.state_in(history)
        key = "last" if point is points[-1] else key_of(files)
        states.setdefault(key, CrashState(f"killed {point.where_in(history)}", files, point.cut is not None))
    return list(states.values())


def _holds_snapshot(trainer: Training, run: Run, seen: FolderState, step: int) -> bool:
    path = next(each.path for each in trainer.snapshots(run) if each.step == step).relative_to(run.folder)
    return files_under(seen, path) == files_under(take(run.folder), path)


def _sizes_to_cut_at(before: FolderState, after: FolderState) -> list[int]:
    """The first, a middle and nearly the last byte of the largest new file, whose size may vary a little."""
    largest = max(entry.size for name, entry in after.items() if before.get(name) != entry)
    return [1, largest // 2, largest - 1 - largest // 50]


def _kills_by_size_limit(
    trainer: Training, recorded: Run, step: int, start: FolderState, sizes: list[int]
) -> Iterator[CrashState]:
    for size in sizes:
        restore(start, recorded.folder)
        run = trainer.run(recorded.plan, Script(KillAtByte(step - 1, size)))
        require(run.end.killed, f"the fault never fired: no file grew past {size} bytes")
        if not run.repeats(recorded):
            partial("native writes were not cut, because two plain runs disagree")
            return
        yield CrashState(f"killed as a file grew past {size} bytes", take(run.folder), mid_write=True)


def failed_saves(trainer: Training, save: Save) -> Iterator[tuple[str, Run]]:
    """A run for each way in which the save's writes can fail, with the name of that way."""
    # It also fills any cache of compiled kernels, whose writes the faults would otherwise meet first.
    plain, recorded = _record(trainer, save.plan, Record(save.step - 1))
    for failure, run in _failed_saves(trainer, save, plain, recorded.history):
        if run.end.raised and run.repeats(plain):
            # The snapshot may be whole after all. Only the plain run saw the weights that it must hold.
            run = replace(run, events=plain.events)
        yield failure, run


@dataclass(frozen=True)
class _SteadyNames:
    """A `Pattern` that keeps the names of two runs, and takes all others for one."""

    names: frozenset[str]

    def __call__(self, name: str) -> str:
        return name if name in self.names else "*"


def _failed_saves(trainer: Training, save: Save, plain: Run, first: History) -> Iterator[tuple[str, Run]]:
    def run_with(mishap: Mishap) -> Run:
        return trainer.run(save.plan, Script(mishap))

    at = save.step - 1
    written = files_under(take(plain.folder), trainer.snapshots(plain)[-1].path.relative_to(plain.folder))
    yield "the folder becomes read-only (EACCES)", run_with(LockFolder(at))
    for size in [0, *_sizes_to_cut_at({}, written)]:
        yield f"the disk is full at byte {size} of a file", run_with(FillDisk(at, size))
    history = _record(trainer, save.plan, Record(at))[1].history
    require_sight(history)
    names = [
        {name for each in run.operations for name in (each.name, each.source)} for run in (first, history)
    ]
    pattern = _SteadyNames(frozenset(names[0] & names[1]))
    # A limit on size alone cannot reach a small file that follows a larger one.
    for index in [at for at, each in enumerate(history.operations) if each.kind in _OPENS][1:]:
        if run := _struck(trainer, save, FullDisk(Trigger.at(history, index, pattern), 0, lasting=True)):
            yield f"the disk is full after `{history.operations[index]}`", run
    calls, landed = [at for at, each in enumerate(history.operations) if can_fail(each)], 0
    for index in calls:
        ways = (
            way for _ in range(_TRIES_TO_HIT) for way in ways_to_fail(history, index, pattern, alone=True)
        )
        if run := next(filter(None, (_struck(trainer, save, way) for way in ways)), None):
            landed += 1
            yield str(run.struck[0].fault), run
    if landed < len(calls):
        partial("some calls differ from run to run, and could not be failed singly")


def _struck(trainer: Training, save: Save, fault: WriteFault) -> Run | None:
    """A device's driver makes the same calls on files of its own, so a fault may miss. That is no verdict."""
    missed = trainer.folder / MISSED
    missed.unlink(missing_ok=True)
    try:
        run = trainer.run(save.plan, Script(RecordFailure(save.step - 1, fault)))
    except Violation:
        if missed.exists():
            return None
        raise
    recorded: Recorded = run.struck[0]
    is_unseen_hit = recorded.was_full and recorded.history.partial
    return run if (recorded.fault and recorded.fault.struck) or is_unseen_hit else None
