"""A job that is killed in the middle of a save. The fault model is stated in `trainconform.faults`."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from trainconform.backend import NotRun, Plan
from trainconform.clauses.definition import Level, clause
from trainconform.faults import image, strace
from trainconform.faults.durability import risks_at_deletion
from trainconform.harness.verdict import Violation, as_control, note, scenario, sweep
from trainconform.scenarios import folders
from trainconform.scenarios.expect import brief, expect, require
from trainconform.scenarios.mishaps import SecondJob
from trainconform.scenarios.probe import Script
from trainconform.scenarios.runs import expect_resumed
from trainconform.scenarios.save_mishaps import KillAtByte, TraceSave
from trainconform.scenarios.saves import EVERY, Save, has_another_filesystem, kill_points, require_linux
from trainconform.scenarios.training import Training

_POINTS = "kill points"
# Shorter than any snapshot's weights. A file of just this size is one that a kill has cut.
_CUT_AT = 61
_SNAPSHOT = "PaddleSpeech, Snapshot.save_checkpoint_and_update"


@clause(
    "crash.kill-during-save",
    Level.CORE,
    source="https://github.com/Lightning-AI/pytorch-lightning/issues/19970",
    cost="A pre-empted job does not come back until someone repairs its folder, or it silently loses work.",
    cure="Write each file under another name in the same folder, and rename it. Believe no half-written one.",
)
def kill_during_save(trainer: Training) -> None:
    """Killed at any file operation of a save, or mid-write, a job restarts unaided, from no earlier than the
    last finished save.

    Each file operation, and the first, a middle and the last byte of each file, in the job's first save, with
    a part-filled window and with a full one; the last also with the temporary folder on another filesystem.
    The restart must have the weights of its step, and must get past its next save.
    """
    require_linux()
    trainer.require_resume()
    cases = [(Save(4, keep=3), False), (Save(6, keep=2), False), (Save(2, keep=3), False)]
    if has_another_filesystem(trainer.folder):
        cases.append((Save(6, keep=2), True))
    else:
        note("there is no other filesystem for the temporary folder")
    with sweep(_POINTS) as point:
        for save, far in cases:
            run, states = kill_points(trainer, save.plan, save.step, far)
            where = ", with the temporary folder on another filesystem" if far else ""
            for state in states:
                with point(f"{save}{where}, {state.point}; a restart"):
                    image.restore(state.image, run.folder)
                    steps = [save.step] if state.finished else [save.previous, save.step]
                    expect_resumed(trainer.restart(run, steps=save.step + EVERY), run, *steps)


@clause(
    "crash.never-zero-snapshots",
    Level.CORE,
    source="Ignite, Checkpoint; Accelerate, save_state",
    cost="One badly timed kill loses the whole job.",
    cure="Delete the old snapshot only after the new one is whole, and never write over it.",
)
def never_zero_snapshots(trainer: Training) -> None:
    """With a limit of 1, a loadable snapshot exists at every point of a save.

    At each file operation and mid-write, some snapshot must load and hold the weights of its step.
    """
    require_linux()
    save = Save(4, keep=1)
    run, states = kill_points(trainer, save.plan, save.step)
    with sweep(_POINTS) as point:
        for state in states:
            with point(f"{save}, {state.point}"):
                image.restore(state.image, run.folder)
                if not trainer.whole_steps(run):
                    left = [str(name) for name, entry in state.image.items() if entry.kind == "file"]
                    raise Violation(
                        "snapshots that load", "one at least", f"none; the files are {brief(left)}"
                    )


@clause(
    "crash.no-litter",
    Level.STRICT,
    source=_SNAPSHOT,
    cost="Each pre-emption leaves a partial snapshot behind, until the disk is full.",
    cure="Give the temporary file a fixed name, or remove your own partial files at each start.",
)
def no_litter(trainer: Training) -> None:
    """Repeated kills do not pile up partial files.

    Four starts in a row each finish a save, and are killed in the middle of writing the next. From the second
    kill to the last, the entries beside snapshots that load must grow no more than when kills come between
    saves. Nor may cut files pile up in the temporary folder.
    """
    require_linux()
    trainer.require_resume()
    counts = _entries_after_kills(trainer, mid_write=True)
    with scenario("keep 2; four starts, each killed in the middle of a write"):
        if counts[-1] > counts[1]:
            usual = _entries_after_kills(trainer, mid_write=False)
            piles_up = counts[-1] - counts[1] > usual[-1] - usual[1]
            expect(
                not piles_up, "entries beside whole snapshots, after each kill", "no growth", brief(counts)
            )
    with scenario(
        f"keep 2; three starts, each killed as a file of its second save grows past {_CUT_AT} bytes"
    ):
        cut = _cut_temporary_files_after_kills(trainer)
        expect(
            len(cut) < 3 or cut[-1] <= cut[1],
            "cut files in the temporary folder, after each kill",
            "no growth",
            brief(cut),
        )


def _cut_temporary_files_after_kills(trainer: Training) -> list[int]:
    """It ends at a kill that leaves none, as the first does for a save that stays in its own folder."""
    temporary = Path(trainer.new_directory())
    plan = Plan(directory=trainer.new_directory(), save_every=EVERY, keep=2)
    counts: list[int] = []
    for step in (4, 6, 8):
        kill = Script(KillAtByte(step - 1, _CUT_AT, temporary))
        with as_control("a restart after a kill fails", see="crash.kill-during-save"):
            trainer.run(replace(plan, steps=step + 1, resume=bool(counts)), kill)
        files = image.files_under(image.take(temporary), Path())
        counts.append(sum(len(data) == _CUT_AT for data in files.values()))
        if not counts[-1]:
            break
    return counts


def _entries_after_kills(trainer: Training, mid_write: bool) -> list[int]:
    run = trainer.run(Plan(steps=4, save_every=EVERY, keep=2))
    counts = []
    for step in (8, 12, 16, 20):
        with as_control("a restart after a kill fails", see="crash.kill-during-save"):
            run, states = kill_points(trainer, replace(run.plan, resume=True, steps=step + 1), step)
        cuts = [state for state in states if state.mid_write] or states
        state = cuts[min(1, len(cuts) - 1)] if mid_write else states[0]
        image.restore(state.image, run.folder)
        litter = {run.folder / name for name in state.image}
        for snapshot in trainer.snapshots(run):
            with suppress(Violation):
                trainer.weights(snapshot)
                litter -= set(folders.entries_under(snapshot.path))
        counts.append(len(litter))
    return counts


@clause(
    "crash.synced-before-delete",
    Level.STRICT,
    source="Orbax, CheckpointManager",
    cost="After a power cut the old snapshot is gone, and the new one is empty or missing.",
    cure="fsync each file, rename, fsync the folder, and only then delete.",
)
def synced_before_delete(trainer: Training) -> None:
    """The new snapshot and its folder are synced before the old one goes.

    Judged from the system calls of a save with a limit of 1, so it needs strace. No power is cut.
    """
    require_linux()
    if reason := strace.why_unavailable():
        raise NotRun(reason)
    save = Save(4, keep=1)
    earlier = trainer.run(replace(save.plan, steps=save.previous))
    old = [path for snapshot in trainer.snapshots(earlier) for path in folders.entries_under(snapshot.path)]
    folders.remove(earlier.folder)
    run = trainer.run(replace(earlier.plan, steps=save.plan.steps), Script(TraceSave(save.step - 1)))
    require(not run.end.raised, f"a traced run raised {run.end.raised}")
    newest = [snapshot.path for snapshot in trainer.snapshots(run) if snapshot.step == save.step]
    found = risks_at_deletion(run.struck[0], old, list(folders.entries_under(newest[0]))) if newest else None
    if found is None:
        raise NotRun("the save did not replace the old snapshot; see snapshot.keeps-newest")
    victim, risks = found
    with scenario(f"{save}, as {victim.relative_to(run.folder)} goes"):
        flaws = "; ".join(f"{path.relative_to(run.folder)} {risk}" for path, risk in sorted(risks.items()))
        expect(not risks, "the new snapshot", "on disk, with its folder's entry", flaws)


def _another_job(plan: Plan) -> Plan:
    return replace(plan, resume=True, steps=10, data_seed=2)


@clause(
    "crash.second-writer",
    Level.STRICT,
    source=_SNAPSHOT,
    cost="A job that was requeued while it still ran, or a wrong path, mixes two runs in one folder.",
    cure="Hold a lock that dies with its owner, such as flock, for the length of the run.",
)
def second_writer(trainer: Training) -> None:
    """A second job on the same folder is refused, or is harmless.

    The first job is paused while the second, on other data, runs, raises or waits. Then the first must
    finish, and its restart must go on from its own last snapshot.
    """
    trainer.require_resume()
    with scenario(
        "keep 2; after 5 steps a job is paused, while another starts in its folder; it goes on to 6"
    ):
        run = trainer.run(
            Plan(steps=6, save_every=EVERY, keep=2), Script(SecondJob(5, _another_job)), "the first job"
        )
        require(run.struck[0], "the second job could not be started")
        note(f"the second job {run.struck[0]}")
        expect_resumed(trainer.restart(run, steps=12), run, 6)
