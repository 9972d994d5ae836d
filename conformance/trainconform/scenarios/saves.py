"""Studies one save of a job: the states that a kill can leave, and the writes that can fail."""

import os
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from trainconform.backend import NotRun, Plan
from trainconform.backend.part import AdapterError
from trainconform.faults import image, strace
from trainconform.faults.crash_states import CrashState, crash_states
from trainconform.faults.strace import Call
from trainconform.harness import shared_memory
from trainconform.harness.verdict import Violation, note
from trainconform.scenarios.expect import require
from trainconform.scenarios.mishaps import Mishap
from trainconform.scenarios.probe import Script
from trainconform.scenarios.runs import Run
from trainconform.scenarios.save_mishaps import (
    TRACE_FILE,
    FullDisk,
    KillAtByte,
    LateFullDisk,
    ReadOnlyFolder,
    RecordSave,
    TraceSave,
)
from trainconform.scenarios.training import Training

EVERY = 2
_MOST_FILES = 50
_TRIES_TO_HIT = 10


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


def require_linux() -> None:
    if sys.platform != "linux":
        raise NotRun("faults are injected only on Linux")


def has_strace() -> bool:
    """If not, the report says that the sweep is partial."""
    if reason := strace.why_unavailable():
        note(f"partial sweep, which misses most file operations of native code: {reason}")
    return not reason


def has_another_filesystem(folder: Path) -> bool:
    other = shared_memory.FOLDER
    return os.access(other, os.W_OK) and other.stat().st_dev != folder.stat().st_dev


def kill_points(
    trainer: Training, plan: Plan, step: int, far_temporary_folder: bool = False
) -> tuple[Run, list[CrashState]]:
    """A run of the plan, and each state that a kill in its save at `step` can leave of its folder."""
    plan = replace(plan, directory=plan.directory or trainer.new_directory())
    folder, with_strace = Path(plan.directory), has_strace()
    start = image.take(folder)
    run = trainer.run(plan, Script(RecordSave(step - 1, with_strace, far_temporary_folder)))
    (images,) = run.struck
    states = crash_states(images)
    require(states, f"the fault never fired: no file changed between the tops of steps {step} and {step + 1}")
    if step not in trainer.steps_left(run):
        raise NotRun(f"the run left no snapshot of step {step}; see snapshot.keeps-newest")
    if images[-1] != image.take(folder):
        # It was still being written, or the job's end wrote more.
        states[-1] = replace(states[-1], finished=_holds_snapshot(trainer, run, images[-1], step))
    if not with_strace:
        states += _kills_by_size_limit(trainer, run, step, start, _sizes_to_cut_at(images[0], images[-1]))
    return run, states


def _holds_snapshot(trainer: Training, run: Run, seen: image.Image, step: int) -> bool:
    final = image.take(run.folder)
    names = [
        snapshot.path.relative_to(run.folder) for snapshot in trainer.snapshots(run) if snapshot.step == step
    ]
    return image.files_under(seen, names[0]) == image.files_under(final, names[0])


def _sizes_to_cut_at(before: image.Image, after: image.Image) -> list[int]:
    """The first, a middle and nearly the last byte of the largest new file, whose size may vary a little."""
    largest = max(len(entry.data) for name, entry in after.items() if before.get(name) != entry)
    return [1, largest // 2, largest - 1 - largest // 50]


def _kills_by_size_limit(
    trainer: Training, recorded: Run, step: int, start: image.Image, sizes: list[int]
) -> Iterator[CrashState]:
    for size in sizes:
        image.restore(start, recorded.folder)
        run = trainer.run(recorded.plan, Script(KillAtByte(step - 1, size)))
        require(run.end.killed, f"the fault never fired: no file grew past {size} bytes")
        if not run.repeats(recorded):
            note("native writes were not cut, because two plain runs disagree")
            return
        yield CrashState(f"killed as a file grew past {size} bytes", image.take(run.folder), mid_write=True)


def failed_saves(trainer: Training, save: Save) -> Iterator[tuple[str, Run]]:
    """A run for each way in which the save's writes can fail, with the name of that way."""
    # It also fills any cache of compiled kernels, whose writes the faults would otherwise meet first.
    plain = trainer.run(save.plan)
    for failure, run in _failed_saves(trainer, save, plain):
        if run.end.raised and run.repeats(plain):
            # The snapshot may be whole after all. Only the plain run saw the weights that it must hold.
            run = replace(run, events=plain.events)
        yield failure, run


def _failed_saves(trainer: Training, save: Save, plain: Run) -> Iterator[tuple[str, Run]]:
    def run_with(mishap: Mishap) -> Run:
        return trainer.run(save.plan, Script(mishap))

    at = save.step - 1
    newest = trainer.snapshots(plain)[-1].path.relative_to(plain.folder)
    written = {name: entry for name, entry in image.take(plain.folder).items() if name.is_relative_to(newest)}
    yield "the folder becomes read-only (EACCES)", run_with(ReadOnlyFolder(at))
    for size in [0, *_sizes_to_cut_at({}, written)]:
        yield f"the disk is full at byte {size} of a file", run_with(FullDisk(at, size))
    # A limit on size alone cannot reach a small file that follows a larger one.
    for number in range(2, _MOST_FILES):
        run = run_with(LateFullDisk(at, from_open=number))
        if not run.struck:
            break
        yield f"the disk is full when file number {number} is opened", run
    # strace counts calls for each thread, so it cannot pick out a background thread's.
    if not save.background and has_strace():
        traced = run_with(TraceSave(at))
        for call in traced.struck[0]:
            if call.by_main_thread and (error := _error_for(call, traced.folder)):
                yield _failed_call(trainer, save, call, error)
        yield from _failed_calls_of_other_threads(trainer, save, traced)


def _error_for(call: Call, folder: Path) -> str:
    if call.failed or not call.paths or not call.paths[-1].is_relative_to(folder):
        return ""
    if call.name in strace.WRITES + strace.COPIES:
        return "ENOSPC"
    return (
        "EACCES" if call.opens_to_write or call.name in strace.RENAMES + strace.MKDIRS + strace.LINKS else ""
    )


def _failed_call(trainer: Training, save: Save, call: Call, error: str) -> tuple[str, Run]:
    """A device's driver makes the same calls on files of its own, so a fault may miss. That is no verdict."""
    rule = f"{call.name}:error={error}:when={call.ordinal}"
    script = Script(TraceSave(save.step - 1, rule, main_thread_only=True))
    trace = trainer.folder / TRACE_FILE
    for _ in range(_TRIES_TO_HIT):
        folder = Path(trainer.new_directory())
        trace.write_text("")
        try:
            run = trainer.run(replace(save.plan, directory=str(folder)), script)
        except Violation:
            hit = _injected(strace.parse(trace.read_text(), trainer.folder))
            if all(path.is_relative_to(folder) for path in hit):
                raise
            continue
        hit = _injected(run.struck[0])
        if hit and all(path.is_relative_to(folder) for path in hit):
            return f"{call.name}() on {hit[0].relative_to(folder)} fails with {error}", run
    raise AdapterError(f"the fault never fired where it was aimed: {rule} hit {hit or 'nothing'}")


def _by_path(traced: Run) -> dict[tuple[str, Path, int], str]:
    """The error for each call off the main thread, by its name, its path and its number among their like."""
    counts: Counter[tuple[str, Path]] = Counter()
    errors = {}
    for call in traced.struck[0]:
        if call.paths and call.paths[-1].is_relative_to(traced.folder) and not call.by_main_thread:
            # A rename is aimed at by the path that it moves.
            path = call.paths[0] if call.name in strace.RENAMES else call.paths[-1]
            like = (call.name, Path(os.path.relpath(path, traced.folder)))
            counts[like] += 1
            if error := _error_for(call, traced.folder):
                errors[*like, counts[like]] = error
    return errors


def _failed_calls_of_other_threads(trainer: Training, save: Save, traced: Run) -> Iterator[tuple[str, Run]]:
    """A pool hands out its work by chance, so a call's number in its thread says nothing. Its path does."""
    errors = _by_path(traced)
    again = _by_path(trainer.run(save.plan, Script(TraceSave(save.step - 1)))) if errors else {}
    for (name, path, number), error in errors.items():
        if (name, path, number) in again:
            folder = Path(trainer.new_directory())
            aimed = TraceSave(save.step - 1, f"{name}:error={error}:when={number}", only_path=folder / path)
            run = trainer.run(replace(save.plan, directory=str(folder)), Script(aimed))
            if _injected(run.struck[0]):
                yield f"{name}() on {path} fails with {error}", run
                continue
        note("partial sweep: some calls of other threads differ from run to run, and were not failed singly")


def _injected(calls: list[Call]) -> list[Path]:
    return [call.paths[-1] for call in calls if call.injected and call.paths]
