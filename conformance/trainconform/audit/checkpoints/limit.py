"""`--saves N`: finds the point in a run's history at which save N is over and the next begins."""

from dataclasses import dataclass

from trainconform.audit.checkpoints.layout import Layout, learn_layout
from trainconform.audit.checkpoints.results import holds_tensors
from trainconform.audit.checkpoints.resume_point import ResumePointFinder
from trainconform.audit.checkpoints.saves import MAX_POINTER_BYTES, Save, find_saves
from trainconform.audit.runs import CommandRun

# How many times as often a file of plain numbers must be written to be taken for the checkpoint.
_PATIENCE = 100
_PATIENCE_SECONDS = 20


@dataclass(frozen=True)
class FirstLimit:
    """For the first runs, when nothing is known about the command's files."""

    count: int

    def __call__(self, run: CommandRun) -> int | None:
        """How many operations to keep, or None if the run has not got that far."""
        layout = learn_layout(run, run)
        saves = find_saves(run.history, layout) if layout else []
        if len(saves) <= self.count:
            return None
        # It may be a status file, which a job can write many times before its first checkpoint.
        has_waited = run.status == 0 or len(saves) > _PATIENCE * self.count or run.seconds > _PATIENCE_SECONDS
        if has_waited or holds_tensors(saves[0].main.version.content):
            return _start_of(saves[self.count])
        return None


@dataclass(frozen=True)
class KnownLimit:
    """For later runs, which may start at any save, and may fail to make one."""

    count: int
    layout: Layout
    finder: ResumePointFinder

    def __call__(self, run: CommandRun) -> int | None:
        saves = find_saves(run.history, self.layout)
        if not saves:
            return None
        is_last = [self.finder.identify(save.main) == {self.count} for save in saves]
        if any(is_last):
            following = len(saves) - is_last[::-1].index(True)
        else:
            following = self.count - self.finder.find(run).save
        return _start_of(saves[following]) if following < len(saves) else None


def _start_of(save: Save) -> int:
    """A pointer that is also written at startup seems to come before each save, but follows the last."""
    proper = [each for each in save.files if each is save.main or each.size > MAX_POINTER_BYTES]
    start = min(each.version.first_op for each in proper)
    has_pointer = any(each.version.first_op < start and each.finished < start for each in save.files)
    return start if has_pointer else save.first
