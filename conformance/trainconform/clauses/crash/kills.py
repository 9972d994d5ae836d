"""A job that is killed in the middle of a save. The fault model is stated in `trainconform.faults`."""

import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from trainconform.backend import Missing, NotRun, Plan, Snapshot
from trainconform.clause import Level, clause
from trainconform.clauses.crash.save_faults import KillAtByte, RecordSave
from trainconform.clauses.crash.saves import (
    have_same_operations,
    kill_points,
    record,
    unless_syncs_are_hidden,
)
from trainconform.faults import disk
from trainconform.faults.durability import Checkpoint, Durability
from trainconform.faults.history import History
from trainconform.faults.state import FolderState, files_under, is_under, remove, resolve, restore, take
from trainconform.harness.expect import brief, expect
from trainconform.harness.verdict import Violation, as_control, incomplete, note, scenario, sweep
from trainconform.scenarios.training.driver import Training
from trainconform.scenarios.training.on_store import LARGE_MIB, StoreTraining
from trainconform.scenarios.training.probe import RunOptions
from trainconform.scenarios.training.runs import Run, expect_resumed
from trainconform.scenarios.training.save_cases import EVERY, SaveCase, require_all_writes_seen, require_linux
from trainconform.stores import UPLOADS

_POINTS = "kill points"
# Smaller than any snapshot's weights, so a file of exactly this size was truncated by a kill.
_CUT_AT = 61


@clause(
    "crash.kill-during-save",
    Level.CORE,
    source="https://github.com/Lightning-AI/pytorch-lightning/issues/19970",
    cost="A preempted job stays down until someone repairs its folder, or silently loses work.",
    cure="Write each file under a temporary name in the same folder, and rename it. Never load a partial "
    "file.",
)
def kill_during_save(trainer: Training) -> None:
    """A job killed at any point in a save restarts without manual repair, from the last completed save or a
    later one.

    A kill at each file operation, and at the first, a middle and the last byte of each file. This covers the
    first save, a save below the checkpoint limit, and a save at the limit, the last also with `TMPDIR` on
    another filesystem if that changes its operations. The restart must have its step's weights and get past
    its next save. On an object store the kill points are the requests that change it, and one more save is
    large enough to be uploaded in parts.
    """
    require_linux()
    trainer.require_resume()
    cases = [(SaveCase(4, keep=3), False), (SaveCase(6, keep=2), False), (SaveCase(2, keep=3), False)]
    if isinstance(trainer, StoreTraining):
        if size := trainer.multipart_size():
            cases.append((SaveCase(4, keep=1, mebibytes=size), False))
        else:
            note(f"a snapshot of {LARGE_MIB[-1]} MiB is not uploaded in parts")
    elif disk.another_filesystem(trainer.folder):
        cases.append((SaveCase(6, keep=2), True))
    else:
        incomplete(disk.NO_OTHER_FILESYSTEM)
    usual: dict[SaveCase, History] = {}
    with sweep(_POINTS) as point:
        for save, other_filesystem in cases:
            run, states = kill_points(trainer, save.plan, save.step, other_filesystem)
            history = run.fault_reports[-1].history
            if other_filesystem and have_same_operations(history, usual[save]):
                continue
            usual[save] = history
            where = ", with the temporary folder on another filesystem" if other_filesystem else ""
            for state in states:
                with point(f"{save}{where}, {state.point}; a restart"):
                    restore(state.files, run.folder)
                    steps = [save.step] if state.finished else [save.previous, save.step]
                    expect_resumed(trainer.restart(run, steps=save.step + EVERY), run, *steps)


@clause(
    "crash.never-zero-snapshots",
    Level.CORE,
    source="Ignite, Checkpoint; Accelerate, save_state",
    cost="One badly timed kill loses the whole job.",
    cure="Delete the old checkpoint only after the new one is complete, and never overwrite it.",
)
def never_zero_snapshots(trainer: Training) -> None:
    """With a limit of 1, a loadable checkpoint exists at every point in a save.

    After a kill at each file operation and mid-write, some checkpoint must load and have its step's weights.
    """
    require_linux()
    trainer.require_deletion()
    save = SaveCase(4, keep=1)
    run, states = kill_points(trainer, save.plan, save.step)
    with sweep(_POINTS) as point:
        for state in states:
            with point(f"{save}, {state.point}"):
                restore(state.files, run.folder)
                if not trainer.valid_steps(run):
                    left = list(files_under(state.files))
                    raise Violation(
                        "snapshots that load", "one at least", f"none; the files are {brief(left)}"
                    )


@clause(
    "crash.no-litter",
    Level.STRICT,
    source="PaddleSpeech, Snapshot.save_checkpoint_and_update",
    cost="Each preemption leaves a partial checkpoint, until the disk is full.",
    cure="Give the temporary file a fixed name, or remove your own partial files at each start.",
)
def no_litter(trainer: Training) -> None:
    """Repeated kills do not accumulate partial files.

    Four consecutive starts each finish one save and are killed while writing the next. From the second kill
    to the last, the number of entries outside loadable checkpoints must grow no more than with kills between
    saves. Partial files must not accumulate in `TMPDIR` either.
    """
    require_linux()
    trainer.require_resume()
    counts = _entries_after_kills(trainer, mid_write=True)
    with scenario("keep 2; four starts, each killed in the middle of a write"):
        if counts[-1] > counts[1]:
            # A log may be named after the second of its start, and quick starts share a second at random.
            counts = _entries_after_kills(trainer, mid_write=True, seconds_apart=True)
            usual = _entries_after_kills(trainer, mid_write=False, seconds_apart=True)
            piles_up = counts[-1] - counts[1] > usual[-1] - usual[1]
            expect(
                not piles_up, "entries beside whole snapshots, after each kill", "no growth", brief(counts)
            )
    if trainer.store:
        return  # each start has a new local disk
    with scenario(
        f"keep 2; three starts, each killed as a file of its second save grows past {_CUT_AT} bytes"
    ):
        cut = _cut_temporary_files_after_kills(trainer)
        piles_up = len(cut) >= 3 and cut[-1] > cut[1]
        expect(not piles_up, "cut files in the temporary folder, after each kill", "no growth", brief(cut))


def _cut_temporary_files_after_kills(trainer: Training) -> list[int]:
    """Stops at the first kill that leaves none, since such a save does not use the temporary folder."""
    temporary = Path(trainer.new_directory())
    plan = Plan(directory=trainer.new_directory(), save_every=EVERY, keep=2)
    counts: list[int] = []
    for step in (4, 6, 8):
        kill = RunOptions(KillAtByte(step - 1, _CUT_AT, temporary))
        with as_control("a restart after a kill fails", see="crash.kill-during-save"):
            trainer.run(replace(plan, steps=step + 1, resume=bool(counts)), kill)
        counts.append(sum(entry.size == _CUT_AT for entry in files_under(take(temporary)).values()))
        if not counts[-1]:
            break
    return counts


def _entries_after_kills(trainer: Training, mid_write: bool, seconds_apart: bool = False) -> list[int]:
    run = trainer.run(Plan(steps=4, save_every=EVERY, keep=2))
    counts = []
    for step in (8, 12, 16, 20):
        if seconds_apart:
            time.sleep(1 - time.time() % 1)
        with as_control("a restart after a kill fails", see="crash.kill-during-save"):
            run, states = kill_points(trainer, replace(run.plan, resume=True, steps=step + 1), step)
        cuts = [state for state in states if state.mid_write] or states
        state = cuts[min(1, len(cuts) - 1)] if mid_write else states[0]
        restore(state.files, run.folder)
        litter = {run.folder / name for name in state.files if not is_under(name, UPLOADS)}
        for snapshot in trainer.snapshots(run):
            with suppress(Violation):
                trainer.weights(snapshot)
                litter -= {snapshot.path, *snapshot.path.rglob("*")}
        counts.append(len(litter))
    return counts


@clause(
    "crash.synced-before-delete",
    Level.STRICT,
    source="Orbax, CheckpointManager",
    cost="After a power failure the old checkpoint is gone, and the new one is empty or missing.",
    cure="fsync each file, rename, fsync the folder, and only then delete.",
)
def synced_before_delete(trainer: Training) -> None:
    """The new checkpoint and its folders are fsynced before the old one is deleted.

    This checks the system calls of a job with a limit of 1, so it needs strace. The parent of each folder
    that the job created on the checkpoint's path must be synced too.
    """
    require_linux()
    trainer.require_deletion()
    save = SaveCase(4, keep=1)
    earlier = trainer.run(replace(save.plan, steps=save.previous))
    old = trainer.snapshots(earlier)
    remove(earlier.folder)
    # The run ends with that save, so that a final save does not add another.
    run, recorded = record(
        trainer, replace(earlier.plan, steps=save.step), RecordSave(save.step - 1, whole_run=True)
    )
    history = recorded.history
    if history.partial:
        raise Missing(history.partial)
    require_all_writes_seen(history)
    new = [snapshot for snapshot in trainer.snapshots(run) if snapshot.step == save.step][:1]
    done = max(recorded.mark, _last_change(history, _names_in(new, run, history.end)))
    checkpoints = [
        Checkpoint(recorded.mark, _names_in(old, run, history.state_after(recorded.mark))),
        Checkpoint(done, _names_in(new, run, history.end)),
    ]
    durability = Durability(history, checkpoints)
    if not (new and durability.drops_a_checkpoint()):
        raise NotRun("the save did not replace the old snapshot; see snapshot.keeps-newest")
    if exposure := next(durability.exposures(), None):
        with unless_syncs_are_hidden(history), scenario(f"{save}, as {exposure.old} goes"):
            problems = "; ".join(f"{name} {risk}" for name, risk in sorted(exposure.risks.items()))
            raise Violation("the new snapshot", "on disk, with the folder entries that lead to it", problems)


def _names_in(snapshots: list[Snapshot], run: Run, state: FolderState) -> list[str]:
    """The snapshots' files, and the symlinks that lead to them."""
    names = []
    for snapshot in snapshots:
        target, links = resolve(state, str(snapshot.path.relative_to(run.folder)), run.folder)
        names += [*links, *(files_under(state, target) if target else ())]
    return names


def _last_change(history: History, names: list[str]) -> int:
    return max((at for at, each in enumerate(history.operations) if each.changes.keys() & names), default=-1)
