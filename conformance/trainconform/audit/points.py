"""Which kill points an audit tries. A default one chooses them by what restarts read."""

from collections.abc import Collection, Hashable, Iterator, Sequence
from itertools import zip_longest

from trainconform.audit.layout import Layout
from trainconform.audit.saves import Save
from trainconform.faults import kills
from trainconform.faults.history import History, Kind
from trainconform.faults.kills import KillPoint
from trainconform.faults.state import is_under

_MOST_SHAPES = 3
# A pointer or a marker that lacks only its last byte may still seem to make sense.
_SHORT_BYTES = 256
_NAMING = (Kind.RENAME, Kind.EXCHANGE, Kind.LINK, Kind.REMOVE)


def saves_to_sweep(saves: Sequence[Save], history: History, layout: Layout) -> list[Save]:
    """One of each shape, latest first. The first has nothing to lose, and no training follows the last."""

    def shape(save: Save) -> Hashable:
        operations = history.operations[save.first : save.last + 1]
        names = layout.names
        return frozenset(
            (each.kind, names.pattern(each.name))
            for each in operations
            if names.family(each.name) not in layout.logs
        )

    by_shape = {shape(save): save for save in saves[1:-1] or saves[1:]}
    return sorted(by_shape.values(), key=lambda save: -save.number)[:_MOST_SHAPES]


class SavePoints:
    """The points of one save."""

    def __init__(self, save: Save, history: History, layout: Layout) -> None:
        self._save, self._history, self._family = save, history, layout.names.family
        self._lasting = layout.lasting - layout.logs
        self._between = kills.after_each_change(history, save.first, save.last)
        self._inside = {each: kills.inside_writes(history, each.version) for each in save.files}
        self.every = kills.in_order(
            self._between + [p for cuts in self._inside.values() for p in cuts.values()]
        )
        self.middle = self._inside[save.main].get("middle")

    def required(self, read: Collection[str]) -> list[KillPoint]:
        """Where a restart that reads those families finds a file half written or empty, or other names."""
        points: list[KillPoint | None] = []
        needed = [each.name for each in self._save.files if each.family in read]
        born = {each.version.born: each for each in self._save.files}
        for point in self._between:
            file = born.get(point.index)
            if file and self.is_read(min(file.version.writes, default=point.index), read):
                cuts = self._inside[file]
                points += [cuts.get("middle"), point, cuts.get("last") if file.size <= _SHORT_BYTES else None]
                # Whole, while the next is not.
                points += [KillPoint(at) for at in file.version.writes[-1:] if len(needed) > 1]
            elif self._changes_what_is_found(point.index, read, needed):
                points.append(point)
        every = set(self.every)
        return [point for point in dict.fromkeys([*points, *self._between[-1:]]) if point and point in every]

    def _changes_what_is_found(self, index: int, read: Collection[str], needed: list[str]) -> bool:
        operation = self._history.operations[index]
        if operation.kind == Kind.CREATE:
            # A restart may look for a marker, and never open it.
            return self._family(operation.name) in self._lasting
        if operation.kind == Kind.MKDIR:
            return any(is_under(name, operation.name) for name in needed)
        return operation.kind in _NAMING and self.is_read(index, read)

    def is_as_good_as(self, point: KillPoint, tried: KillPoint, opened: Collection[str]) -> bool:
        """Whether the two differ only in files that the restart from the one did not open: in how much of a
        half-written file there is, or in how far a deletion has got."""
        operations = self._history.operations
        operation = operations[point.index]
        if operation.kind == Kind.REMOVE:
            between = operations[tried.index : point.index + 1]
            is_close = bool(between) and all(each.kind == Kind.REMOVE for each in between)
        else:
            between = [operation]
            is_same_file = operation.node is not None and operations[tried.index].node == operation.node
            is_unfinished = point.cut is not None or point.index < tried.index
            is_close = is_same_file and is_unfinished and tried.cut is not None
        return is_close and not any(name in opened for each in between for name in each.changes)

    def is_read(self, index: int, read: Collection[str]) -> bool:
        return any(self._family(name) in read for name in self._history.operations[index].changes)

    def others(self) -> list[KillPoint]:
        """Best first. A file is tried empty, half written and whole, and not after each write."""
        operations = self._history.operations
        by_size = sorted(self._inside, key=lambda each: -each.size)
        halves = [self._inside[each]["middle"] for each in by_size if "middle" in self._inside[each]]
        ends = {each.version.writes[-1] for each in self._save.files if each.version.writes}
        naming = [point for point in self._between if operations[point.index].kind != Kind.WRITE]
        whole = [point for point in self._between if point.index in ends]
        return list(dict.fromkeys(_in_turn(_ends_first(naming), halves, whole[::-1])))


def _ends_first(points: list[KillPoint]) -> list[KillPoint]:
    """The two ends, and then ever finer steps between them."""
    inner = sorted(range(1, len(points) - 1), key=lambda at: -(at & -at))
    return [points[at] for at in dict.fromkeys([0, len(points) - 1, *inner])] if points else []


def _in_turn(*groups: list[KillPoint]) -> Iterator[KillPoint]:
    return (point for rank in zip_longest(*groups) for point in rank if point)
