"""Chooses which kill points to try, by the files that restarts read."""

from collections.abc import Collection, Hashable
from itertools import zip_longest
from pathlib import PurePosixPath

from trainconform.audit.checkpoints.layout import SavedFile
from trainconform.audit.checkpoints.saves import MAX_POINTER_BYTES, Save
from trainconform.audit.inject.samples import sample, size_class
from trainconform.audit.record.baseline import Baseline
from trainconform.faults import kills
from trainconform.faults.history import Kind
from trainconform.faults.kills import KillPoint

_MAX_SAVES = 3
_NAME_CHANGES = (Kind.RENAME, Kind.EXCHANGE, Kind.LINK, Kind.REMOVE)


def saves_to_sweep(baseline: Baseline) -> list[Save]:
    """One save for each distinct set of operations, latest first.

    It avoids the first save, which has nothing to lose, and the last, which no training follows.
    """
    saves, names, logs = baseline.saves, baseline.layout.names, baseline.layout.logs

    def shape(save: Save) -> Hashable:
        operations = (
            each for each in save.operations_in(baseline.history) if names.family(each.name) not in logs
        )
        return frozenset((each.kind, names.pattern(each.name)) for each in operations)

    by_shape = {shape(save): save for save in saves[1:-1] or saves[1:]}
    return sorted(by_shape.values(), key=lambda save: -save.number)[:_MAX_SAVES]


class SaveKillPoints:
    def __init__(self, save: Save, baseline: Baseline) -> None:
        history, layout = baseline.history, baseline.layout
        self._save, self._operations, self._family = save, history.operations, layout.names.family
        self._pattern = layout.names.pattern
        self._permanent = layout.permanent - layout.logs
        self._between = kills.after_each_change(history, save.first, save.last)
        self._inside = {each: kills.inside_writes(history, each.version) for each in save.files}
        self.all = kills.in_order(
            self._between + [p for cuts in self._inside.values() for p in cuts.values()]
        )
        self.middle = self._inside[save.main].get("middle")

    def required(self, read: Collection[str]) -> list[KillPoint]:
        """The points at which a file of a family in `read` is empty, half written, renamed or deleted.

        Of many like files, only a sample is taken.
        """
        needed = [each.name for each in self._save.files if each.family in read]
        folders = {str(folder) for name in needed for folder in PurePosixPath(name).parents}
        begun_at = {each.version.first_op: each for each in self._save.files}
        files, changes = {}, []
        for index in (point.index for point in self._between):
            file = begun_at.get(index)
            if file and self._changes_any(file.version.first_write, read):
                files[index] = file
            elif self._changes_listing(index, read, folders):
                changes.append(index)
        chosen = sample([(at, self._pattern(file.name), self._handling(file)) for at, file in files.items()])
        for kind in {self._operations[at].kind for at in changes}:
            chosen |= sample([self._change(at) for at in changes if self._operations[at].kind == kind])
        points: list[KillPoint | None] = []
        for index in sorted(chosen):
            if file := files.get(index):
                cuts = self._inside[file]
                # A pointer or a marker that lacks only its last byte may still look valid.
                last = cuts.get("last") if file.size <= MAX_POINTER_BYTES else None
                points += [cuts.get("middle"), KillPoint(index), last]
                # This file is complete, and the next is not.
                points += [KillPoint(at) for at in file.version.writes[-1:] if len(needed) > 1]
            else:
                points.append(KillPoint(index))
        valid = set(self.all)
        return [point for point in dict.fromkeys([*points, *self._between[-1:]]) if point and point in valid]

    def _handling(self, file: SavedFile) -> Hashable:
        """Its size, and the steps by which it gets its name, with any other file that they replace."""
        steps = [(self._operations[at], name) for at, name in file.version.names]
        return size_class(file.size), tuple(
            (each.kind, self._pattern(name).rpartition("/")[0], name in each.replaced) for each, name in steps
        )

    def _change(self, index: int) -> tuple[int, str, Hashable]:
        operation = self._operations[index]
        entry = operation.changes.get(operation.name) or operation.replaced.get(operation.name)
        handling = entry and (entry.kind, size_class(entry.size)), operation.name in operation.replaced
        return index, self._pattern(operation.name), handling

    def _changes_listing(self, index: int, read: Collection[str], folders: set[str]) -> bool:
        operation = self._operations[index]
        if operation.kind == Kind.CREATE or (operation.kind == Kind.WRITE and operation.request):
            # A restart may check that a marker file exists, and never open it.
            return self._family(operation.name) in self._permanent
        if operation.kind == Kind.MKDIR:
            return operation.name in folders
        return operation.kind in _NAME_CHANGES and self._changes_any(index, read)

    def _changes_any(self, index: int, families: Collection[str]) -> bool:
        return any(self._family(name) in families for name in self._operations[index].changes)

    def are_equivalent(self, point: KillPoint, tried: KillPoint, opened: Collection[str]) -> bool:
        """Whether they differ only in how far a write or deletion got, in files that were not `opened`."""
        operation = self._operations[point.index]
        if operation.kind == Kind.REMOVE:
            between = self._operations[tried.index : point.index + 1]
            is_close = bool(between) and all(each.kind == Kind.REMOVE for each in between)
        else:
            between = [operation]
            is_same_file = operation.node is not None and self._operations[tried.index].node == operation.node
            is_unfinished = point.cut is not None or point.index < tried.index
            is_close = is_same_file and is_unfinished and tried.cut is not None
        return is_close and not any(name in opened for each in between for name in each.changes)

    def by_priority(self) -> list[KillPoint]:
        """Most useful first. Each file is tried empty, half written and complete, not after every write."""
        by_size = sorted(self._inside, key=lambda each: -each.size)
        halves = [self._inside[each].get("middle") for each in by_size]
        last_writes = {each.version.writes[-1] for each in self._save.files if each.version.writes}
        not_writes = [point for point in self._between if self._operations[point.index].kind != Kind.WRITE]
        complete = [point for point in self._between if point.index in last_writes]
        interleaved = zip_longest(_ends_first(not_writes), filter(None, halves), complete[::-1])
        return list(dict.fromkeys(point for rank in interleaved for point in rank if point))


def _ends_first(points: list[KillPoint]) -> list[KillPoint]:
    """The two ends, and then ever finer steps between them."""
    inner = sorted(range(1, len(points) - 1), key=lambda at: -(at & -at))
    return [points[at] for at in dict.fromkeys([0, len(points) - 1, *inner])] if points else []
