"""What happens to a folder of snapshots when the job starts again, after a user or a failure disturbed it."""

import time
from dataclasses import replace
from pathlib import Path

from trainconform.backend import NotRun, Plan
from trainconform.clause import Level, clause
from trainconform.harness.expect import brief, expect, expect_equal
from trainconform.harness.verdict import as_control, note, scenario
from trainconform.scenarios.mode_axis import Mode, in_both_modes
from trainconform.scenarios.training import folders
from trainconform.scenarios.training.driver import Training
from trainconform.scenarios.training.probe import Script
from trainconform.scenarios.training.runs import Run, expect_resumed
from trainconform.scenarios.training.step_faults import FailStep

_FULL_WINDOW = Plan(steps=12, save_every=2, keep=3)


def _left_if_undisturbed(trainer: Training, plan: Plan, steps: int) -> list[int]:
    """What a plain restart leaves. A flaw in plain rotation is charged to its own clause alone."""
    trainer.require_resume(plan.graph)
    with as_control("an undisturbed restart fails", see="snapshot.rotates-after-restart"):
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
    plan, tolerant = Plan(steps=4, save_every=2, keep=2), Script(may_refuse=True)
    with scenario("4 steps, keep 2; the user adds files; a restart to 10"):
        run = trainer.run(plan)
        strangers = _add_strangers(run.folder, trainer.snapshots(run)[0].path)
        among_strangers = trainer.restart(run, tolerant, steps=10)
        _expect_untouched(strangers, run, "the user's files")
    if among_strangers.end.raised:
        # Tripping over one file must not hide what rotation does to another.
        with scenario("4 steps, keep 2; the user adds a backup of a snapshot; a restart to 10"):
            run = trainer.run(plan)
            oldest = trainer.snapshots(run)[0].path
            backup = oldest.with_name(f"{oldest.name}.bak")
            folders.copy(oldest, backup)
            files = folders.contents(backup)
            trainer.restart(run, tolerant, steps=10)
            _expect_untouched(files, run, "the user's files")
    with scenario("4 steps, keep 2; the folder is copied; the copy is restarted to 10"):
        run = trainer.run(plan)
        original, copy = run.folder, trainer.new_directory()
        files = folders.contents(original)
        folders.copy(original, Path(copy))
        in_copy = trainer.restart(run, tolerant, directory=copy, steps=10)
        _expect_untouched(files, run, "the original's files")
    for restart, where in [(among_strangers, "among the user's files"), (in_copy, "in a copied folder")]:
        if restart.end.raised:
            raise NotRun(f"nothing was lost, but a restart {where} did not finish: {restart.end.raised}")


def _add_strangers(directory: Path, snapshot: Path) -> dict[Path, bytes]:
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
    harmed = [
        f"{path.relative_to(root)} was {'changed' if path in now else 'deleted'}"
        for path in sorted(files)
        if now.get(path) != files[path]
    ]
    expect(not harmed, subject, "all as they were", "; ".join(harmed))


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
    due = _left_if_undisturbed(trainer, replace(plan, steps=4), 12)
    with scenario(
        f"a save every 2, keep {keep}; {failure.error.__name__} after {done} steps; a restart to 12"
    ):
        run = trainer.run(plan, Script(failure))
        left = trainer.steps_left(run)
        expect(done in left, "snapshots left by the failure", f"step {done} among them", brief(left))
        expect_resumed(trainer.restart(run), run, done)
        rotated = [step for step in trainer.steps_left(run) if step != done]
        expect_equal(rotated, [step for step in due if step != done], "snapshots left by the restart")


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
        run = trainer.run(Plan(steps=4, save_every=2, keep=0), Script(may_refuse=True))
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
    due = _left_if_undisturbed(trainer, _FULL_WINDOW, 16)
    with scenario("12 steps, a save every 2, keep 3; the folder is moved; a restart to 16"):
        run = trainer.run(_FULL_WINDOW)
        moved = run.folder.rename(trainer.new_directory())
        _expect_as_undisturbed(trainer, trainer.restart(run, directory=str(moved), steps=16), run, due)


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
    due = _left_if_undisturbed(trainer, _FULL_WINDOW, 14)
    for times, seconds_apart in [("reversed", 300), ("equal", 0)]:
        with scenario(f"12 steps, a save every 2, keep 3; file times {times}; a restart to 14"):
            run = trainer.run(_FULL_WINDOW)
            _turn_times_back(trainer, run, seconds_apart)
            _expect_as_undisturbed(trainer, trainer.restart(run, steps=14), run, due)
    rescuing = Plan(steps=6, save_every=2, keep=3, save_on_error=True)
    if not trainer.lacks(rescuing):
        with scenario(
            "a save every 2; a failure after 5 steps, which are saved; file times reversed; a restart"
        ):
            untouched, run = (trainer.run(rescuing, Script(FailStep(5))) for _ in range(2))
            with as_control("a failed job does not restart", see="snapshot.on-error"):
                begin = expect_resumed(trainer.restart(untouched), untouched, 5, 4)
            _turn_times_back(trainer, run, 300)
            expect_resumed(trainer.restart(run), run, begin)


def _turn_times_back(trainer: Training, run: Run, seconds_apart: int) -> None:
    an_hour_ago = round(time.time()) - 3600
    files = [path for path in folders.entries_under(run.folder) if not path.is_dir()]
    by_time = sorted(files, key=lambda path: path.lstat().st_mtime_ns)
    # Snapshots come last and by step, because the clock is too coarse to have ordered them.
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
    due = _left_if_undisturbed(trainer, _FULL_WINDOW, 18)
    for step in (8, 10):
        with scenario(
            f"12 steps, a save every 2, keep 3; step {step}'s snapshot is deleted; a restart to 18"
        ):
            run = trainer.run(_FULL_WINDOW)
            doomed = [snapshot for snapshot in trainer.snapshots(run) if snapshot.step == step]
            if not doomed:
                raise NotRun(f"the run left no snapshot of step {step}; see snapshot.keeps-newest")
            folders.remove(doomed[0].path)
            remaining = [each for each in due if each != step]
            _expect_as_undisturbed(trainer, trainer.restart(run, steps=18), run, remaining)


def _expect_as_undisturbed(trainer: Training, restart: Run, earlier: Run, due: list[int]) -> None:
    expect_resumed(restart, earlier, earlier.plan.steps)
    expect_equal(trainer.steps_left(restart), due, "snapshots left")
