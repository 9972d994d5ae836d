"""Restarts in a snapshot folder that a user or a failure has changed."""

import time
from dataclasses import replace
from pathlib import Path

from trainconform.backend import NotRun, Plan
from trainconform.clause import Level, clause
from trainconform.harness.expect import brief, expect, expect_equal
from trainconform.harness.verdict import as_control, note, scenario
from trainconform.scenarios.both_modes import Mode, in_both_modes
from trainconform.scenarios.training import folders
from trainconform.scenarios.training.driver import Training
from trainconform.scenarios.training.probe import RunOptions
from trainconform.scenarios.training.runs import Run, expect_resumed
from trainconform.scenarios.training.step_faults import FailStep

_AT_LIMIT = Plan(steps=12, save_every=2, keep=3)


def _left_by_normal_restart(trainer: Training, plan: Plan, steps: int) -> list[int]:
    """The steps that a normal restart leaves. Comparing with these keeps a rotation bug to its own clause."""
    trainer.require_resume(plan.graph)
    with as_control("a restart fails even without a fault", see="snapshot.rotates-after-restart"):
        return trainer.steps_left(trainer.restart(trainer.run(plan), steps=steps))


@clause(
    "snapshot.rotates-after-restart",
    Level.CORE,
    source="PaddleSpeech, Snapshot.initialize; Ignite, Checkpoint(include_self)",
    cost="Each restart leaks checkpoints until the disk is full.",
    cure="Rebuild the list of checkpoints from the folder at each start.",
)
def rotates_after_restart(trainer: Training) -> None:
    """Checkpoints from before a restart count toward the limit, and are rotated.

    Two restarts in a row. The first saves once, and the second replaces every checkpoint.
    """
    trainer.require_rotation()
    trainer.require_resume()
    run = trainer.run(Plan(steps=6, save_every=2, keep=3))
    for steps, newest in [(8, [4, 6, 8]), (16, [12, 14, 16])]:
        with scenario(f"a save every 2, keep 3, stopped at {run.plan.steps} and restarted to {steps}"):
            run = trainer.restart(run, steps=steps)
            expect_equal(trainer.steps_left(run), newest, "snapshots left")


@clause(
    "snapshot.spares-other-files",
    Level.CORE,
    source="PaddleSpeech, Snapshot.save_checkpoint_and_update",
    cost="A backup, or another experiment's checkpoints, are deleted.",
    cure="Delete only exact names in this folder. Do not follow stored absolute paths or a loose glob.",
)
def spares_other_files(trainer: Training) -> None:
    """A run deletes none of the user's files, inside or outside its folder, and resuming a copy leaves the
    original intact.

    Text files and renamed copies of a checkpoint are put in and next to the folder before a restart. If the
    restart raises, it is repeated with only the `.bak` copy. Then a copy of a folder is resumed. Files are
    compared byte for byte.
    """
    trainer.require_resume()
    plan, may_raise = Plan(steps=4, save_every=2, keep=2), RunOptions(may_raise=True)
    with scenario("4 steps, keep 2; the user adds files; a restart to 10"):
        run = trainer.run(plan)
        user_files = _add_user_files(run.folder, trainer.snapshots(run)[0].path)
        with_user_files = trainer.restart(run, may_raise, steps=10)
        _expect_untouched(user_files, run, "the user's files")
    if with_user_files.end.raised:
        # An error caused by one file must not hide what rotation does to another.
        with scenario("4 steps, keep 2; the user adds a backup of a snapshot; a restart to 10"):
            run = trainer.run(plan)
            oldest = trainer.snapshots(run)[0].path
            backup = oldest.with_name(f"{oldest.name}.bak")
            folders.copy(oldest, backup)
            files = folders.contents(backup)
            trainer.restart(run, may_raise, steps=10)
            _expect_untouched(files, run, "the user's files")
    with scenario("4 steps, keep 2; the folder is copied; the copy is restarted to 10"):
        run = trainer.run(plan)
        original, copy = run.folder, trainer.new_directory()
        files = folders.contents(original)
        folders.copy(original, Path(copy))
        in_copy = trainer.restart(run, may_raise, directory=copy, steps=10)
        _expect_untouched(files, run, "the original's files")
    for restart, where in [(with_user_files, "among the user's files"), (in_copy, "in a copied folder")]:
        if restart.end.raised:
            raise NotRun(f"nothing was lost, but a restart {where} did not finish: {restart.end.raised}")


def _add_user_files(directory: Path, snapshot: Path) -> dict[Path, bytes]:
    copies = [
        snapshot.with_name(f"{snapshot.name}.bak"),
        snapshot.with_name(f"my-model{snapshot.suffix}"),
        directory.with_name(f"{directory.name}-old") / snapshot.name,
    ]
    texts = [directory / "readme.txt", snapshot.with_name("notes.tmp"), directory.with_name("beside.txt")]
    for path in copies:
        folders.copy(snapshot, path)
    for path in texts:
        path.write_text("The user's own.\n")
    return {file: data for path in copies + texts for file, data in folders.contents(path).items()}


def _expect_untouched(files: dict[Path, bytes], run: Run, subject: str) -> None:
    root = run.folder.parent
    now = folders.contents(root)
    changed = [
        f"{path.relative_to(root)} was {'changed' if path in now else 'deleted'}"
        for path in sorted(files)
        if now.get(path) != files[path]
    ]
    expect(not changed, subject, "all as they were", "; ".join(changed))


@clause(
    "snapshot.on-error",
    Level.CORE,
    source="PaddleSpeech, Snapshot(snapshot_on_error)",
    cost="The save on failure corrupts the folder, or deletes the only checkpoint.",
    cure="Keep one entry for each step, so that a step saved twice is not counted twice.",
)
@in_both_modes
def on_error(trainer: Training, mode: Mode) -> None:
    """After a save on failure, the job resumes from that step and keeps rotating, even if the step had just
    been saved.

    A step raises before it changes anything: after 5 updates, and after 4 (just saved) with limits of 2 and
    1. The failure's checkpoint may stay out of the rotation. Graph mode runs only the first case.
    """
    for done, keep in [(5, 2)] if mode.graph else [(5, 2), (4, 2), (4, 1)]:
        _fail_and_restart(trainer, FailStep(done), keep, mode.graph)


@clause(
    "snapshot.on-interrupt",
    Level.STRICT,
    source="PaddleSpeech, Trainer.run",
    cost="Ctrl-C loses all work since the last regular save.",
    cure="Catch `KeyboardInterrupt` too. It is not a subclass of `Exception`.",
)
def on_interrupt(trainer: Training) -> None:
    """A framework that saves on failure also saves on `KeyboardInterrupt`.

    It is raised after 5 updates, before the next step changes anything.
    """
    _fail_and_restart(trainer, FailStep(5, KeyboardInterrupt), keep=2)


def _fail_and_restart(trainer: Training, failure: FailStep, keep: int, graph: bool = False) -> None:
    done = failure.at
    plan = Plan(steps=12, save_every=2, keep=keep, save_on_error=True, graph=graph)
    expected = _left_by_normal_restart(trainer, replace(plan, steps=4), 12)
    with scenario(
        f"a save every 2, keep {keep}; {failure.error.__name__} after {done} steps; a restart to 12"
    ):
        run = trainer.run(plan, RunOptions(failure))
        left = trainer.steps_left(run)
        expect(done in left, "snapshots left by the failure", f"step {done} among them", brief(left))
        expect_resumed(trainer.restart(run), run, done)
        rotated = [step for step in trainer.steps_left(run) if step != done]
        expect_equal(rotated, [step for step in expected if step != done], "snapshots left by the restart")


@clause(
    "snapshot.limit-lowered",
    Level.STRICT,
    source="PaddleSpeech, Snapshot.save_checkpoint_and_update",
    cost="Lowering the limit frees no disk space.",
    cure="At each save, delete until the limit is met, not just one checkpoint.",
)
def limit_lowered(trainer: Training) -> None:
    """A lower limit takes effect after a restart.

    The limit goes from 5 to 2, and the restart saves three times.
    """
    trainer.require_rotation()
    trainer.require_resume()
    with scenario("10 steps with keep 5, then a restart to 16 with keep 2; a save every 2"):
        run = trainer.restart(trainer.run(Plan(steps=10, save_every=2, keep=5)), steps=16, keep=2)
        expect_equal(trainer.steps_left(run), [14, 16], "snapshots left")


@clause(
    "snapshot.zero-limit",
    Level.STRICT,
    source="PaddleSpeech, Snapshot(max_size=0)",
    cost="The job deletes each checkpoint as soon as it is written, and then cannot restart.",
    cure="Reject a limit that keeps nothing before training begins.",
)
def zero_limit(trainer: Training) -> None:
    """A limit of 0 is either rejected before training or leaves a folder in which the job can restart.

    It may mean "keep all" or "never save".
    """
    trainer.require_rotation()
    trainer.require_resume()
    with scenario("4 steps, a save every 2, keep 0, and a restart to 8"):
        run = trainer.run(Plan(steps=4, save_every=2, keep=0), RunOptions(may_raise=True))
        if run.end.raised:
            late = f"{run.end.raised}, in update {len(run.updates)}"
            expect(not run.updates, "the refusal", "before the first update", late)
            note(f"refused with {run.end.raised}")
        else:
            trainer.restart(run, steps=8)


@clause(
    "snapshot.moved-folder",
    Level.STRICT,
    source="PaddleSpeech, Snapshot.initialize; Lightning, ModelCheckpoint(dirpath)",
    cost="The job cannot resume on another machine or mount point.",
    cure="Find checkpoints by listing the folder, not through stored absolute paths.",
)
def moved_folder(trainer: Training) -> None:
    """A checkpoint folder still resumes and rotates after it is moved."""
    expected = _left_by_normal_restart(trainer, _AT_LIMIT, 16)
    with scenario("12 steps, a save every 2, keep 3; the folder is moved; a restart to 16"):
        run = trainer.run(_AT_LIMIT)
        moved = run.folder.rename(trainer.new_directory())
        _expect_normal_restart(trainer, trainer.restart(run, directory=str(moved), steps=16), run, expected)


@clause(
    "snapshot.ignores-mtime",
    Level.STRICT,
    source="transformers, Trainer; pytorch-pfn-extras, snapshot",
    cost="After a copy or a download, the job resumes from an old checkpoint and deletes a newer one.",
    cure="Order checkpoints by step, never by mtime.",
)
def ignores_mtime(trainer: Training) -> None:
    """File modification times affect neither resuming nor rotation.

    The checkpoints of steps 8, 10 and 12, and all other files, get mtimes in reverse order and minutes apart,
    and then equal mtimes. If the framework saves on failure, a failed job's mtimes are reversed too.
    """
    expected = _left_by_normal_restart(trainer, _AT_LIMIT, 14)
    for times, seconds_apart in [("reversed", 300), ("equal", 0)]:
        with scenario(f"12 steps, a save every 2, keep 3; file times {times}; a restart to 14"):
            run = trainer.run(_AT_LIMIT)
            _reverse_mtimes(trainer, run, seconds_apart)
            _expect_normal_restart(trainer, trainer.restart(run, steps=14), run, expected)
    saving_on_error = Plan(steps=6, save_every=2, keep=3, save_on_error=True)
    if not trainer.lacks(saving_on_error):
        with scenario(
            "a save every 2; a failure after 5 steps, which are saved; file times reversed; a restart"
        ):
            untouched, run = (trainer.run(saving_on_error, RunOptions(FailStep(5))) for _ in range(2))
            with as_control("a failed job does not restart", see="snapshot.on-error"):
                begin = expect_resumed(trainer.restart(untouched), untouched, 5, 4)
            _reverse_mtimes(trainer, run, 300)
            expect_resumed(trainer.restart(run), run, begin)


def _reverse_mtimes(trainer: Training, run: Run, seconds_apart: int) -> None:
    an_hour_ago = round(time.time()) - 3600
    files = [path for path in folders.entries_under(run.folder) if not path.is_dir()]
    by_time = sorted(files, key=lambda path: path.lstat().st_mtime_ns)
    # Snapshots are set last, by step, because their mtimes are too coarse to give their order.
    for paths in (by_time, [snapshot.path for snapshot in trainer.snapshots(run)]):
        for position, path in enumerate(paths):
            folders.set_times(path, an_hour_ago - position * seconds_apart)


@clause(
    "snapshot.old-file-removed",
    Level.STRICT,
    source="PaddleSpeech, Snapshot.save_checkpoint_and_update",
    cost="Freeing disk space by hand crashes the job at its next save.",
    cure="When rotating, ignore a checkpoint that is already gone.",
)
def old_file_removed(trainer: Training) -> None:
    """Deleting an old checkpoint by hand breaks neither resuming nor rotation.

    The oldest of three is deleted, and in another run the middle one.
    """
    trainer.require_rotation()
    expected = _left_by_normal_restart(trainer, _AT_LIMIT, 18)
    for step in (8, 10):
        with scenario(
            f"12 steps, a save every 2, keep 3; step {step}'s snapshot is deleted; a restart to 18"
        ):
            run = trainer.run(_AT_LIMIT)
            to_delete = [snapshot for snapshot in trainer.snapshots(run) if snapshot.step == step]
            if not to_delete:
                raise NotRun(f"the run left no snapshot of step {step}; see snapshot.keeps-newest")
            folders.remove(to_delete[0].path)
            remaining = [each for each in expected if each != step]
            _expect_normal_restart(trainer, trainer.restart(run, steps=18), run, remaining)


def _expect_normal_restart(trainer: Training, restart: Run, earlier: Run, expected: list[int]) -> None:
    expect_resumed(restart, earlier, earlier.plan.steps)
    expect_equal(trainer.steps_left(restart), expected, "snapshots left")
