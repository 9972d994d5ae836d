"""Restarts from a folder whose newest snapshot was corrupted after it was saved."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from trainconform.backend import Net, NotRun
from trainconform.clause import Level, clause
from trainconform.faults import damage
from trainconform.faults.state import FolderState, files_under, restore, take
from trainconform.harness.expect import expect, same_bits
from trainconform.harness.notices import news
from trainconform.harness.verdict import Violation, as_control, has_gone_on, sweep
from trainconform.scenarios.training.driver import THREE_EPOCHS, Training
from trainconform.scenarios.training.probe import RunOptions
from trainconform.scenarios.training.runs import Run, expect_resumed
from trainconform.scenarios.training.trajectory import expect_same_trajectory

# Both are epoch boundaries, where most frameworks resume best.
_PREVIOUS, _NEWEST, _END = 4, 8, 10
_PLAN = replace(THREE_EPOCHS, steps=_NEWEST, save_every=4, keep=3)
# A store may keep small tensors in its checksummed index, and large ones in files with no checksum.
_WIDE = Net(sizes=(4, 1024, 3))
_SETTING = f"snapshots of steps {_PREVIOUS} and {_NEWEST}"


@dataclass
class _CheckpointFolder:
    """A finished job's folder, for restarts with one corruption at a time."""

    trainer: Training
    run: Run
    intact: FolderState
    undamaged: Run

    @classmethod
    def of(cls, trainer: Training, run: Run) -> "_CheckpointFolder":
        trainer.require_resume()
        intact = take(run.folder)
        with as_control("an undamaged restart fails", see="snapshot.holds-its-step"):
            undamaged = trainer.restart(run, RunOptions(record_notices=True), steps=_END)
            expect_resumed(undamaged, run, run.plan.steps)
        restore(intact, run.folder)
        return cls(trainer, run, intact, undamaged)

    def newest_files(self) -> list[dict[str, bytes]]:
        """The files of each snapshot of the newest step. A framework may keep it under two names."""
        paths = {each.path.resolve() for each in self.trainer.snapshots(self.run) if each.step == _NEWEST}
        if not paths:
            raise NotRun(f"the run left no snapshot of step {_NEWEST}; see snapshot.keeps-newest")
        copies = [_bytes_under(self.intact, path.relative_to(self.run.folder)) for path in sorted(paths)]
        # An alias that the adapter did not list, such as last.ckpt, may be the one that a restart reads.
        bias = self.undamaged.updates[0].weights["b0"].tobytes()
        for name, data in _bytes_under(self.intact, Path()).items():
            if bias in data and not any(name in files for files in copies):
                copies.append({name: data})
        return copies

    def restart(self, damaged: FolderState) -> Run:
        restore(damaged, self.run.folder)
        return self.trainer.restart(self.run, RunOptions(may_raise=True, record_notices=True), steps=_END)

    def warned(self, restart: Run) -> bool:
        """Whether it reported anything that the undamaged restart did not, ignoring numbers."""
        return bool(news(restart.end.notices, self.undamaged.end.notices))

    def why_unrepeatable(self) -> str:
        """Empty if two undamaged restarts agree."""
        try:
            expect_same_trajectory(self.restart(self.intact), self.undamaged)
        except Violation as violation:
            return f"two undamaged restarts disagree ({violation.subject})"
        return ""

    def is_unaffected(self, restart: Run) -> bool:
        first = restart.updates[0] if restart.updates else None
        return bool(
            first and first.done == _NEWEST and same_bits(first.weights, self.undamaged.updates[0].weights)
        )


def _bytes_under(state: FolderState, folder: Path) -> dict[str, bytes]:
    return {name: entry.content.read() for name, entry in files_under(state, folder).items()}


def _tensor_data(folder: _CheckpointFolder, files: dict[str, bytes]) -> Iterator[tuple[str, int]]:
    """Yields a file and an offset for each weight; then, if some are compressed, more in the largest file."""
    weights = folder.undamaged.updates[0].weights
    places = [
        (name, data.find(value.tobytes()) + value.nbytes // 8 * 4)
        for value in weights.values()
        for name, data in files.items()
        if value.tobytes() in data
    ]
    yield from places
    if not all(any(value.tobytes() in data for data in files.values()) for value in weights.values()):
        largest = max(files, key=lambda name: len(files[name]))
        yield from [(largest, len(files[largest]) * eighth // 8) for eighth in range(1, 8)]


@clause(
    "crash.truncated-newest",
    Level.STRICT,
    source="PaddleSpeech, Snapshot.initialize; Keras, BackupAndRestore(double_checkpoint)",
    cost="One truncated file blocks every restart, though older checkpoints are intact.",
    cure="If the newest does not load, move it aside, warn, and try the previous one.",
)
def truncated_newest(trainer: Training) -> None:
    """If the newest checkpoint is truncated, a restart warns and resumes from the previous one.

    The weights file is truncated inside the weights, to zero length, and by one byte. Any output that an
    undamaged restart does not produce counts as a warning. A truncation with no effect is skipped.
    """
    folder = _CheckpointFolder.of(trainer, trainer.run(_PLAN))
    tried = set()
    with sweep("cuts") as point:
        # A store may hold the weights twice, and never read one of the files.
        for copies in zip(*(_tensor_data(folder, files) for files in folder.newest_files()), strict=False):
            if copies[0][0] in tried:
                continue
            tried.add(copies[0][0])
            harmful = False
            for cut, length in [("inside the weights", None), ("to nothing", 0), ("by its last byte", -1)]:
                with point(f"{_SETTING}; {copies[0][0]} is cut {cut}; a restart"):
                    ends = {name: at if length is None else length for name, at in copies}
                    harmful |= _falls_back(folder, ends)
            if harmful or has_gone_on():
                return
    raise NotRun("no truncation affected data that a restart reads")


def _falls_back(folder: _CheckpointFolder, ends: dict[str, int]) -> bool:
    """False if the truncation has no effect. Otherwise the restart must warn and fall back."""
    damaged = folder.intact
    for name, end in ends.items():
        damaged = damage.cut(damaged, name, end % folder.intact[name].size)
    restart = folder.restart(damaged)
    raised = restart.end.raised
    expect(not raised, "the restart", f"it goes on from step {_PREVIOUS}", f"it raised {raised}")
    if folder.is_unaffected(restart):
        return False
    expect_resumed(restart, folder.run, _PREVIOUS)
    expect(folder.warned(restart), "what the user is told", "a warning", "nothing")
    return True


@clause(
    "crash.bit-flip",
    Level.STRICT,
    source="Paddle, paddle.load",
    cost="Training silently continues from corrupted weights.",
    cure="Store a checksum of every byte, and verify it at each load.",
)
def bit_flip(trainer: Training) -> None:
    """A single flipped bit in the newest checkpoint's tensor data is detected.

    The lowest bit of one element of each weight is flipped, in small and large tensors. Weights are located
    by their bytes; if they are compressed, bits of the largest file are flipped. The restart may raise, warn
    or use the previous checkpoint. The result is `not-run` if no flip is detected or changes the restart.
    """
    with sweep("flips") as point:
        for net, size in [(_PLAN.net, "small"), (_WIDE, "large")]:
            folder = _CheckpointFolder.of(trainer, trainer.run(replace(_PLAN, net=net)))
            noticed = 0
            for places in zip(*(_tensor_data(folder, each) for each in folder.newest_files()), strict=False):
                where = f"a bit of byte {places[0][1]} of {places[0][0]}"
                with point(f"{_SETTING}, with {size} tensors; {where} is flipped; a restart"):
                    noticed += _is_noticed(folder, places)
            if not noticed and not has_gone_on():
                raise NotRun(f"with {size} tensors, no flipped bit affected data that a restart reads")


def _is_noticed(folder: _CheckpointFolder, places: tuple[tuple[str, int], ...]) -> bool:
    """False if the flip has no effect. A flip that silently changes the restart is a violation."""
    damaged = folder.intact
    # Hard links share their bytes, and a second flip would undo the first.
    for name, at in {folder.intact[name].node: (name, at) for name, at in places}.values():
        damaged = damage.flipped(damaged, name, at)
    restart = folder.restart(damaged)
    if restart.end.raised or folder.warned(restart):
        return True
    if expect_resumed(restart, folder.run, _PREVIOUS, _NEWEST) == _PREVIOUS:
        return True
    # In compressed data the flip may have hit the optimizer's state, which shows only in the next steps.
    try:
        expect_same_trajectory(restart, folder.undamaged)
    except Violation:
        if not folder.why_unrepeatable():
            raise
    return False


@clause(
    "crash.missing-part",
    Level.STRICT,
    source="transformers, Trainer; Accelerate, load_state",
    cost="After a partial copy or upload, the job silently continues without its optimizer state, or from "
    "step 0.",
    cure="Record which files a checkpoint has, and treat it as corrupt if any is missing.",
)
def missing_part(trainer: Training) -> None:
    """If any one file of a save is missing, a restart is exact, warns or raises. It never diverges silently.

    The job uses shuffling, dropout and a schedule. Exact means the same steps as an undamaged restart from
    the newest checkpoint or the previous one.
    """
    plan = trainer.with_supported(replace(_PLAN, steps=_PREVIOUS), shuffle=True, dropout=0.5, halve_every=3)
    earlier = _CheckpointFolder.of(trainer, trainer.run(plan))
    folder = _CheckpointFolder.of(trainer, trainer.restart(earlier.run, steps=_NEWEST))
    undamaged = {_PREVIOUS: earlier.undamaged, _NEWEST: folder.undamaged}
    if reason := folder.why_unrepeatable():
        raise NotRun(f"{reason}, so nothing can be compared")
    written = [
        name for name, entry in files_under(folder.intact).items() if earlier.intact.get(name) != entry
    ]
    with sweep("files") as point:
        for name in written:
            with point(f"{_SETTING}; {name} is removed; a restart that gives no warning"):
                restart = folder.restart(damage.removed(folder.intact, name))
                if not (restart.end.raised or folder.warned(restart)):
                    begin = expect_resumed(restart, folder.run, _NEWEST, _PREVIOUS)
                    expect_same_trajectory(restart, undamaged[begin])
