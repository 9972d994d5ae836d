"""`--saves N`: finds the point in a run's history at which save N is over and the next begins.

A run is looked at while it goes on, so its history may end anywhere. The point must not depend on where.
"""

from dataclasses import dataclass, replace

from trainconform.audit.checkpoints.layout import Layout, SavedFile, learn_layout
from trainconform.audit.checkpoints.results import holds_tensors
from trainconform.audit.checkpoints.resume_point import ResumePointFinder
from trainconform.audit.checkpoints.saves import MAX_POINTER_BYTES, find_saves
from trainconform.audit.runs import CommandRun
from trainconform.faults.history import History, Kind

# How much more often, or how long, a file without tensors is written before it counts as the checkpoint.
_PATIENCE = 100
_PATIENCE_SECONDS = 20
_LEAST_TRAINING_SECONDS = 0.01


@dataclass(frozen=True)
class FirstLimit:
    """For the first runs, when nothing is known about the command's files."""

    count: int

    def __call__(self, run: CommandRun) -> int | None:
        """How many operations to keep, or None if the run has not got that far."""
        layout = learn_layout(run, run, drafts=() if run.status == 0 else _drafts(run))
        mains = layout.main_files(run.history) if layout else []
        if layout is None or len(mains) <= self.count:
            return None
        # It may be a status file, which a job can write many times before its first checkpoint.
        has_waited = run.status == 0 or len(mains) > _PATIENCE * self.count or run.seconds > _PATIENCE_SECONDS
        if has_waited or holds_tensors(mains[0].version.content):
            return _start_of(mains[self.count], run.history, layout)
        return None


@dataclass(frozen=True)
class KnownLimit:
    """For later runs, which may start at any save, and may fail to make one."""

    count: int
    layout: Layout
    finder: ResumePointFinder

    def __call__(self, run: CommandRun) -> int | None:
        mains = self.layout.main_files(run.history)
        if not mains:
            return None
        # Count on from the last save that is known, since a restart may first save again what it has loaded.
        numbers = [self.finder.identify(main) for main in mains]
        known = [(at, min(found)) for at, found in enumerate(numbers) if len(found) == 1]
        at, number = known[-1] if known else (-1, self.finder.find(run).save)
        following = at + 1 + self.count - number
        if following >= len(mains):
            return None
        return _start_of(mains[following], run.history, self.layout) if following else 0


def _drafts(run: CommandRun) -> list[str]:
    """The names that files have only until they are renamed into place.

    Writing `a` and renaming it to `b` is the same cycle as keeping the old `a` as a backup `b` and writing a
    new one. They differ in where the training falls.
    """
    operations = run.history.operations
    renames = [at for at, each in enumerate(operations) if each.kind == Kind.RENAME and not each.error]
    arrived = {operations[at].name for at in renames}
    left = [at for at in renames if operations[at].source not in arrived]
    backups = set()
    for source in {operations[at].source for at in left}:
        pauses = [(run.pauses[at], run.pauses[at + 1]) for at in left if operations[at].source == source]
        if len(pauses) > 1 and all(before > max(after, _LEAST_TRAINING_SECONDS) for before, after in pauses):
            backups.add(source)
    return [
        name
        for at in left
        if operations[at].source not in backups
        for name, entry in operations[at].changes.items()
        if entry is None
    ]


def _start_of(main: SavedFile, history: History, layout: Layout) -> int:
    """The first operation of the save that this main file is part of."""
    so_far = replace(
        history, operations=history.operations[: max(main.version.first_op, _named_at(main)) + 1]
    )
    save = find_saves(so_far, layout)[-1]
    proper = [each for each in save.files if each is save.main or each.size > MAX_POINTER_BYTES]
    start = min(each.version.first_op for each in proper)
    # A pointer that is also written at startup seems to come before each save, but follows the last.
    has_pointer = any(each.finished < start and not _share_a_folder(each, main) for each in save.files)
    return start if has_pointer else _with_earlier_deletions(history, save.first)


def _with_earlier_deletions(history: History, start: int) -> int:
    """A save that begins by deleting the last one may delete that one's marker before its data."""
    operations = history.operations
    while start and operations[start].kind == operations[start - 1].kind == Kind.REMOVE:
        start -= 1
    return start


def _named_at(file: SavedFile) -> int:
    return next(at for at, name in file.version.names if name == file.name)


def _share_a_folder(file: SavedFile, main: SavedFile) -> bool:
    """Whether both are in a folder with a number, which is that of their save."""
    folder = main.name.rpartition("/")[0]
    return file.name.startswith(f"{folder}/") and any(map(str.isdecimal, folder.rpartition("/")[2]))
