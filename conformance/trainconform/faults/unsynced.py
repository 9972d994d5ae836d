"""Tracks what is only in the page cache, by the filesystem model that `power_cuts` states."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from trainconform.faults.content import Content
from trainconform.faults.history import ROOT_NODE, History, Kind, Operation
from trainconform.faults.state import DirEntry, FolderState, is_under

Slot = tuple[int, str]
"""A folder's node, and a name in it."""
Span = tuple[int, int]
_END = 1 << 63


@dataclass(eq=False)
class NameChange:
    """What one operation did to names. It reaches the disk whole or not at all."""

    index: int
    label: str
    slots: dict[Slot, tuple[int | None, int | None]]
    """The node that each name pointed to before and after."""
    needs: list["NameChange"]
    """Earlier changes that are on disk if this one is."""

    @property
    def deletes(self) -> bool:
        """It deletes or replaces something, and does not just move it."""
        before, after = map(set, zip(*self.slots.values(), strict=True))
        return bool(before - after - {None})


@dataclass
class DirtyFile:
    on_disk: Content | None
    """The content at its last sync. None if the file had no name then, so that it was not seen."""
    index: int = -1
    """The operation that changed it last."""
    least_size: int = _END
    """The smallest size that it has been truncated to since."""
    spans: list[Span] = field(default_factory=list)
    """The bytes that the next sync writes."""
    dropped: list[Span] = field(default_factory=list)
    """The bytes that a failed sync gave up on."""

    @property
    def truncated(self) -> Content:
        """What is on disk if a truncation got there, and no write."""
        content = self.on_disk or Content()
        return content.resized(self.least_size) if self.least_size < content.size else content

    def without_writes(self, content: Content, within: Iterable[Span] = ((0, _END),)) -> Content:
        """The file at its present size, with old bytes or zeros in place of the unsynced ones."""
        old = self.truncated.resized(content.size)
        lost = [part for span in within for part in _inside(self.spans, span)]
        return content.patched(old, _inside([*lost, *self.dropped], (0, content.size)))


class Unsynced:
    def __init__(self, history: History, given: Sequence[str] = ()) -> None:
        """The history's start is taken to be on disk, as are the folders in `given` once they exist."""
        self.files: dict[int, DirtyFile] = {}
        """By node."""
        self.names: dict[NameChange, None] = {}
        """An ordered set, oldest first."""
        self.entries: dict[int, DirEntry] = {}
        """The latest entry of each node. Deleted ones stay, since a power cut may bring them back."""
        self.folders: dict[int, dict[str, int]] = defaultdict(dict)
        """By node, the names in each folder."""
        self._history, self._given = history, given
        self._by_folder: dict[int, dict[str, list[NameChange]]] = defaultdict(dict)
        self._note_entries(history.start, history.start)

    def replay(self) -> Iterator[tuple[int, Operation, FolderState]]:
        """Follows the history, once. Like `History.replay`, but with the operations that failed."""
        state = dict(self._history.start)
        for index, operation in enumerate(self._history.operations):
            operation.apply_to(state)
            self._note_entries([*operation.changes, *operation.times], state)
            if operation.kind == Kind.SYNC:
                self._sync(operation)
            elif not operation.error:
                self._change_data(index, operation)
                self._change_names(index, operation, state)
            yield index, operation, state

    def held_by(self, name: str, state: FolderState) -> list[int | None]:
        """The nodes that an unsynced name has pointed to since it was last on disk."""
        changes = self._changes_of(slot := _slot_of(name, state))
        return [each.slots[slot][0] for each in changes[:1]] + [each.slots[slot][1] for each in changes]

    def with_needs(self, changes: Iterable[NameChange]) -> set[NameChange]:
        """Those changes, and the unsynced ones that they cannot reach the disk without."""
        found, pending = set(), list(changes)
        while pending:
            if (change := pending.pop()) not in found and change in self.names:
                found.add(change)
                pending += change.needs
        return found

    def _note_entries(self, names: Iterable[str], state: FolderState) -> None:
        for name in filter(state.__contains__, names):
            folder, base = _slot_of(name, state)
            self.entries[state[name].node] = state[name]
            self.folders[folder][base] = state[name].node

    def _change_data(self, index: int, operation: Operation) -> None:
        for each in operation.unsynced:
            self.files[each] = DirtyFile(Content(), index, spans=[(0, _END)])
        node, kind = operation.node, operation.kind
        before = next((each for each in operation.replaced.values() if each.node == node), None)
        if node is None or not (kind in (Kind.WRITE, Kind.RESIZE) or (kind == Kind.CREATE and before)):
            return
        if operation.synced and node not in self.files:
            return
        file = self.files.setdefault(node, DirtyFile(before.content if before else None))
        file.index = index
        if before and (size := self.entries[node].size) < before.size:
            file.least_size = min(file.least_size, size)
            file.spans, file.dropped = _inside(file.spans, (0, size)), _inside(file.dropped, (0, size))
        if span := operation.span:
            file.dropped = _outside(file.dropped, span)
            continues = file.spans and file.spans[-1][1] == span[0]
            file.spans.append((file.spans.pop()[0], span[1]) if continues else span)
            if operation.synced:
                self._sync_data(node, span)

    def _change_names(self, index: int, operation: Operation, state: FolderState) -> None:
        # Another process may have made these folders, in a call that is recorded later.
        for name in reversed(path_and_parents(operation.name)[1:]):
            if name in operation.changes:
                self._add(index, f"{Kind.MKDIR} {name}", [name], operation, state)
        # What is inside a renamed folder keeps its name in that folder.
        self._add(index, str(operation), [operation.name, operation.source], operation, state)
        for name in operation.replaced.keys() - state.keys():
            if name.rpartition("/")[0] not in operation.changes:
                folder, base = _slot_of(name, state)
                self.folders[folder].pop(base, None)

    def _add(
        self, index: int, label: str, names: list[str], operation: Operation, state: FolderState
    ) -> None:
        slots = {}
        for name in filter(operation.changes.__contains__, names):
            before, after = (e.node if e else None for e in (operation.replaced.get(name), state.get(name)))
            if before != after:
                slots[_slot_of(name, state)] = before, after
        if not slots:
            return
        needed = list(slots)
        if len({folder for folder, _ in slots}) > 1:
            # Otherwise the file would be in neither folder.
            targets = [name for name in names if name in state]
            needed += [_slot_of(each, state) for name in targets for each in path_and_parents(name)[1:]]
        # A folder is emptied before it is deleted.
        for node in {before for before, _ in slots.values()} - {after for _, after in slots.values()}:
            needed += [(node, base) for base in self._by_folder.get(node, ())] if node is not None else []
        needs = [each for slot in needed for each in self._changes_of(slot)[-1:]]
        change = NameChange(index, label, slots, needs)
        self.names[change] = None
        for folder, base in slots:
            self._by_folder[folder].setdefault(base, []).append(change)
        if names[0] in state and any(is_under(each, names[0]) for each in self._given):
            self._sync_names([change])

    def _changes_of(self, slot: Slot) -> list[NameChange]:
        return self._by_folder.get(slot[0], {}).get(slot[1], [])

    def _sync(self, operation: Operation) -> None:
        node, span = operation.node, operation.span or (0, _END)
        for each in [each for each in self.files if node in (None, each)]:
            if operation.error:
                file = self.files[each]
                file.dropped += _inside(file.spans, span)
                file.spans = _outside(file.spans, span)
            else:
                self._sync_data(each, span)
        if operation.error:
            return
        if node is None:
            self._sync_names(list(self.names))
        else:
            self._sync_names([changes[-1] for changes in self._by_folder.get(node, {}).values()])

    def _sync_data(self, node: int, span: Span) -> None:
        """Any sync of a file covers its size."""
        file = self.files[node]
        file.spans = _outside(file.spans, span)
        if not (file.spans or file.dropped):
            del self.files[node]
        elif entry := self.entries.get(node):
            file.on_disk, file.least_size = file.without_writes(entry.content), _END

    def _sync_names(self, changes: list[NameChange]) -> None:
        for change in self.with_needs(changes):
            del self.names[change]
            change.needs = []
            for folder, base in change.slots:
                self._by_folder[folder][base].remove(change)
                if not self._by_folder[folder][base]:
                    del self._by_folder[folder][base]


def path_and_parents(name: str) -> list[str]:
    names = [name]
    while name := name.rpartition("/")[0]:
        names.append(name)
    return names


def _slot_of(name: str, state: FolderState) -> Slot:
    folder, _, base = name.rpartition("/")
    return state[folder].node if folder in state else ROOT_NODE, base


def _inside(spans: list[Span], limits: Span) -> list[Span]:
    parts = ((max(start, limits[0]), min(stop, limits[1])) for start, stop in spans)
    return [(start, stop) for start, stop in parts if start < stop]


def _outside(spans: list[Span], hole: Span) -> list[Span]:
    return _inside(spans, (0, hole[0])) + _inside(spans, (hole[1], _END))
