"""Which snapshots a run keeps, and what they hold."""

import json
import pickle
from collections import OrderedDict
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainconform.backend import NotRun, Plan
from trainconform.clause import Level, clause
from trainconform.faults import state
from trainconform.harness.expect import brief, expect, expect_equal
from trainconform.harness.verdict import Violation, as_control, describe, note, partial, scenario
from trainconform.scenarios.mode_axis import Mode, in_both_modes
from trainconform.scenarios.training import folders
from trainconform.scenarios.training.driver import Training
from trainconform.scenarios.training.probe import Script
from trainconform.scenarios.training.resuming import expect_same_trajectory
from trainconform.scenarios.training.runs import Run, expect_resumed
from trainconform.scenarios.training.step_faults import HoldThreads


@clause(
    "snapshot.keeps-newest",
    Level.CORE,
    source="Parakeet, test_snapshot; https://github.com/huggingface/accelerate/issues/1163",
    cost="The newest checkpoints are deleted, or old ones fill the disk.",
    cure="Sort by step number. Sorted as text, 100 comes before 99.",
)
def keeps_newest(trainer: Training) -> None:
    """With a limit of N, exactly the N newest checkpoints remain.

    1,000 steps with a save every 10 and a limit of 5; a limit of 1; and runs whose step number or save count
    gains a digit, one of them in the relative folder `./run`.
    """
    trainer.require_rotation()
    for steps, every, keep, directory in [
        (1000, 10, 5, ""),
        (6, 2, 1, ""),
        (12, 1, 2, "./run"),
        (102, 3, 3, ""),
    ]:
        with scenario(f"{steps} steps, a save every {every}, keep {keep}"):
            run = trainer.run(Plan(directory=directory, steps=steps, save_every=every, keep=keep))
            newest = list(range(every, steps + 1, every))[-keep:]
            expect_equal(trainer.steps_left(run), newest, "snapshots left")


@clause(
    "snapshot.keeps-all",
    Level.CORE,
    source="PaddleSpeech, Snapshot(max_size=-1)",
    cost="Checkpoints that the user asked to keep are deleted.",
    cure='Do not treat the value for "no limit" as a number, or replace it with a default.',
)
def keeps_all(trainer: Training) -> None:
    """With no limit, no checkpoint is deleted.

    Twelve saves, which is more than the usual default limits.
    """
    trainer.require_rotation()
    with scenario("24 steps, a save every 2, no limit"):
        run = trainer.run(Plan(steps=24, save_every=2))
        # Some frameworks also save the first weights.
        left = [step for step in trainer.steps_left(run) if step > 0]
        expect_equal(left, list(range(2, 25, 2)), "snapshots left")


@clause(
    "snapshot.keeps-best",
    Level.CORE,
    source="https://github.com/huggingface/transformers/issues/25129",
    cost="The job's best model is deleted.",
    cure="Store the best score with the checkpoints, and resolve paths before comparing them.",
)
def keeps_best(trainer: Training) -> None:
    """The best checkpoint by a metric survives rotation, the end of training and a restart with worse scores.

    The best score comes at an early step or at the last, with limits of 2 and 1, in an absolute folder and in
    `./run`. That checkpoint must keep its weights, and the others must still rotate.
    """
    trainer.require_resume()
    for steps, best, keep, directory in [(12, 4, 2, ""), (6, 2, 1, "./run"), (4, 4, 1, "./other")]:
        script = Script(best_step=best)
        setting = f"a save every 2, keep {keep}, the best score at step {best}, in {directory or 'a folder'}"
        with scenario(f"{steps} steps, {setting}"):
            plan = Plan(directory=directory, steps=steps, save_every=2, keep=keep, keep_best=True)
            run = trainer.run(plan, script)
            _expect_best_kept(trainer, run, best)
        with scenario(f"{steps} steps and a restart to {steps + 8}, {setting}"):
            trainer.restart(run, script, steps=steps + 8)
            _expect_best_kept(trainer, run, best)


def _expect_best_kept(trainer: Training, run: Run, best: int) -> None:
    snapshots = trainer.snapshots(run)
    left, most = sorted({snapshot.step for snapshot in snapshots}), (run.plan.keep or 0) + 1
    expect(best in left, "snapshots left", f"step {best} among them", brief(left))
    expect(len(left) <= most, "snapshots left", f"at most {most}, with the best", brief(left))
    for snapshot in snapshots:
        if snapshot.step == best:
            trainer.expect_holds_its_step(run, snapshot)


@clause(
    "snapshot.holds-its-step",
    Level.CORE,
    source="PaddleSpeech, StandardUpdater.update",
    cost="A restart silently repeats or skips an update, or starts from the wrong weights.",
    cure="Save after both the update and the step counter's increment, and restore both.",
)
@in_both_modes
def holds_its_step(trainer: Training, mode: Mode) -> None:
    """Each checkpoint restores the state of the step that it is named after.

    Its weights must be bit-identical to the run's at that step. A restart must begin at the newest
    checkpoint's step, with its weights.
    """
    with scenario("10 steps, a save every 2, keep 5"):
        run = trainer.run(Plan(steps=10, save_every=2, keep=5, graph=mode.graph))
        snapshots = trainer.snapshots(run)
        if not snapshots:
            raise NotRun("the run left no snapshot; see snapshot.keeps-newest")
        for snapshot in snapshots:
            trainer.expect_holds_its_step(run, snapshot)
    with scenario("10 steps, a save every 2, keep 5, and a restart to 14"):
        expect_resumed(trainer.restart(run, steps=14), run, snapshots[-1].step)


@clause(
    "snapshot.async-isolated",
    Level.CORE,
    source="https://github.com/Lightning-AI/pytorch-lightning/issues/20953",
    cost="A checkpoint silently holds weights from a later step, or from several.",
    cure="Copy the tensors before the save call returns, so that the writer does not read live ones.",
)
@in_both_modes
def async_isolated(trainer: Training, mode: Mode) -> None:
    """An asynchronous save captures the state at the time of the call, while training continues.

    The framework's Python threads and forked processes are paused from the save until two more updates are
    done. The checkpoint must have its step's weights, and must resume like a synchronous one (later
    checkpoints are removed first). The result is `not-run` if nothing was paused, or if the checkpoint was
    complete before the writer was released.
    """
    plan = Plan(steps=8, save_every=5, keep=5, background=True, graph=mode.graph)
    with scenario("a background save at step 5, whose writer is held until step 7"):
        run = trainer.run(plan, Script(HoldThreads(4, until=7)))
        snapshots = [snapshot for snapshot in trainer.snapshots(run) if snapshot.step == 5]
        expect(snapshots, "snapshots left", "step 5 among them", brief(trainer.steps_left(run)))
        trainer.expect_holds_its_step(run, snapshots[0])
        (at_release,), name = run.struck, snapshots[0].path.relative_to(run.folder)
        overlapped = at_release is not None and (
            state.files_under(at_release, name) != state.files_under(state.take(run.folder), name)
        )
        _expect_same_restart_as_ordinary(trainer, run)
    if not overlapped:
        raise NotRun(
            "the save could not be made to overlap training: no Python thread or fork that writes it was held"
        )


def _expect_same_restart_as_ordinary(trainer: Training, run: Run) -> None:
    """The weights are only part of the state. The rest shows in the steps after a restart."""
    if reason := trainer.lacks(replace(run.plan, resume=True)):
        note(f"only the weights were compared: {reason}")
        return
    trainer.require_resume(run.plan.graph)
    ordinary = trainer.run(replace(run.plan, directory="", background=False))
    if not run.repeats(ordinary):
        note("only the weights were compared: two uninterrupted runs disagree")
        return
    # A framework that also saves at its end would go on from that save.
    for snapshot in [*trainer.snapshots(run), *trainer.snapshots(ordinary)]:
        if snapshot.step > 5:
            folders.remove(snapshot.path)
    further = 10  # as far as the next save: a background writer that was never used may fail to close
    try:
        with as_control("no restart goes back to step 5", see="crash.missing-part"):
            due = trainer.restart(ordinary, steps=further)
            expect_resumed(due, ordinary, 5)
    except NotRun as reason:
        partial(f"only the weights were compared: {reason}")
        return
    expect_same_trajectory(trainer.restart(run, steps=further), due)


@clause(
    "snapshot.paddle-layout",
    Level.PADDLE,
    source="PaddleSpeech, Snapshot",
    cost="Scripts written for Paddle's layout cannot find the checkpoints.",
    cure="Keep Paddle's names and keys, and add your own beside them.",
)
def paddle_layout(trainer: Training) -> None:
    """Checkpoints are `checkpoints/snapshot_iter_N.pdz`, pickles with the keys `epoch`, `iteration`,
    `main_params` and `main_optimizer`, listed in `checkpoints/records.jsonl` by `time`, `path` and
    `iteration`.

    The suite reads the files itself, without running code from them.
    """
    with scenario("8 steps, a save every 2, keep 3"):
        run = trainer.run(Plan(steps=8, save_every=2, keep=3))
        folder = run.folder / "checkpoints"
        names = {step: f"snapshot_iter_{step}.pdz" for step in (4, 6, 8)}
        found = sorted(path.name for path in folder.glob("*.pdz"))
        expect_equal(found, list(names.values()), "snapshots in checkpoints/")
        for step, name in names.items():
            state = _read(folder / name, "a pickle", _read_inert_pickle)
            _expect_keys(state, ["epoch", "iteration", "main_params", "main_optimizer"], name)
            expect_equal(state["iteration"], step, f"`iteration` in {name}")
        records = _read(folder / "records.jsonl", "JSON lines", _read_json_lines)
        for record in records:
            _expect_keys(record, ["time", "path", "iteration"], "a line of records.jsonl")
        listed = [(record["iteration"], Path(str(record["path"])).name) for record in records]
        expect_equal(listed, list(names.items()), "what records.jsonl lists")


def _expect_keys(found: object, keys: list[str], subject: str) -> None:
    present = list(found) if isinstance(found, dict) else []
    expect(all(key in present for key in keys), f"keys of {subject}", f"at least {keys}", brief(present))


def _read(path: Path, form: str, reader: Any) -> Any:
    try:
        return reader(path)
    except Exception as error:
        raise Violation(path.name, form, describe(error)) from None


def _read_json_lines(path: Path) -> list[object]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


class _Inert:
    """Stands for every class and function that a pickle names."""

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...

    def __setitem__(self, key: object, value: object) -> None: ...


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return OrderedDict if (module, name) == ("collections", "OrderedDict") else _Inert


def _read_inert_pickle(path: Path) -> object:
    with path.open("rb") as file:
        return _InertUnpickler(file).load()
