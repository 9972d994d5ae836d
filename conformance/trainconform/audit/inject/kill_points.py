"""Chooses which kill points to try, by the files that restarts read."""

from collections.abc import Collection, Hashable
from itertools import zip_longest

from trainconform.audit.checkpoints.saves import MAX_POINTER_BYTES, Save
from trainconform.audit.record.baseline import Baseline
from trainconform.faults import kills
from trainconform.faults.history import Kind
from trainconform.faults.kills import KillPoint
from trainconform.faults.state import is_under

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
        self._permanent = layout.permanent - layout.logs
        self._between = kills.after_each_change(history, save.first, save.last)
        self._inside = {each: kills.inside_writes(history, each.version) for each in save.files}
        self.all = kills.in_order(
            self._between + [p for cuts in self._inside.values() for p in cuts.values()]
        )
        self.middle = self._inside[save.main].get("middle")

    def required(self, read: Collection[str]) -> list[KillPoint]:
        """The points at which a file of a family in `read` is empty, half written, renamed or deleted."""
        points: list[KillPoint | None] = []
        needed = [each.name for each in self._save.files if each.family in read]
        begun_at = {each.version.first_op: each for each in self._save.files}
        for point in self._between:
            file = begun_at.get(point.index)
            if file and self._changes_any(file.version.first_write, read):
                cuts = self._inside[file]
                # A pointer or a marker that lacks only its last byte may still look valid.
                points += [
                    cuts.get("middle"),
                    point,
                    cuts.get("last") if file.size <= MAX_POINTER_BYTES else None,
                ]
                # This file is complete, and the next is not.
                points += [KillPoint(at) for at in file.version.writes[-1:] if len(needed) > 1]
            elif self._changes_listing(point.index, read, needed):
                points.append(point)
        valid = set(self.all)
        return [point for point in dict.fromkeys([*points, *self._between[-1:]]) if point and point in valid]

    def _changes_listing(self, index: int, read: Collection[str], needed: list[str]) -> bool:
        operation = self._operations[index]
        if operation.kind == Kind.CREATE:
            # A restart may check that a marker file exists, and never open it.
            return self._family(operation.name) in self._permanent
        if operation.kind == Kind.MKDIR:
            return any(is_under(name, operation.name) for name in needed)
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
