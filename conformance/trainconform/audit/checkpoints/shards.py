"""What each rank writes in a save, and how far the saves have got when ranks overtake each other."""

from collections import Counter
from collections.abc import Hashable, Sequence

from trainconform.audit.checkpoints.layout import Layout, SavedFile
from trainconform.audit.checkpoints.saves import Save
from trainconform.faults.history import History, Kind, Operation


def rank_of(file: SavedFile, history: History) -> int | None:
    return history.operations[file.version.first_write].rank


def shards_of(save: Save, history: History, layout: Layout) -> dict[int, SavedFile]:
    """By rank, the largest file that it writes and that a restart reads."""
    files = [each for each in save.needed(layout)[::-1] if not each.version.is_link]
    by_rank = {rank: each for each in files if (rank := rank_of(each, history)) is not None}
    return dict(sorted(by_rank.items()))


def on_rank(operation: Operation | None) -> str:
    """To follow the operation in a message."""
    return "" if operation is None or operation.rank is None else f", on rank {operation.rank}"


class SaveCounter:
    """Counts the finished saves at a point of any run that began with an empty folder."""

    def __init__(self, history: History, layout: Layout, saves: Sequence[Save]) -> None:
        self._names = layout.names
        self._patterns = frozenset().union(*(save.patterns(layout) for save in saves))
        self._folders = {each.rpartition("/")[0] for each in self._patterns}
        self._needed = [self._done(history, save.last) for save in saves]

    def finished(self, history: History, index: int) -> int:
        """A save is finished once every rank has done all that it had by then in the uninterrupted run."""
        done = self._done(history, index)
        return sum(needed <= done for needed in self._needed)

    def _done(self, history: History, index: int) -> Counter[Hashable]:
        # Any rank may be the one that makes a folder, deletes one or commits.
        return Counter(
            (each.rank if each.node else None, each.kind, self._names.family(each.name))
            for each in history.operations[: index + 1]
            if each.changes and each.kind not in (Kind.MKDIR, Kind.REMOVE)
            if (pattern := self._names.pattern(each.name)) in self._patterns or pattern in self._folders
        )
