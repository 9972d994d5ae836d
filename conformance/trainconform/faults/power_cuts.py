"""The folder states that a power cut can leave, derived from a history as in ALICE and SQLite's crash tests.

The filesystem model is what fsync(2) promises, plus an atomic rename. A given filesystem may keep more.

- A file's data and size are on disk once the file is synced. Until then it may be as it was at its last sync
  (empty, if it is new), or truncated and not yet written, or of its new size with old bytes or zeros in any
  of the sectors that were written. Bytes that were not written never change.
- A failed sync drops the data that it should have written, as Linux does. No later sync brings that to disk,
  unless it is written again.
- A change of names (a new file, folder or link, a deletion, a rename, an exchange) is on disk once its folder
  is synced. Until then it is either whole or undone, whatever becomes of the file's data and of other names.
- Only this order is kept: changes of one name reach the disk in turn, and a folder is emptied before it is
  deleted. A rename between two folders never loses the file, so it is on disk once either is synced, and
  not before the folder that it moves the file into.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from trainconform.faults.content import Content
from trainconform.faults.history import ROOT_NODE, History, Kind
from trainconform.faults.state import FolderState, key_of
from trainconform.faults.unsynced import DirtyFile, NameChange, Slot, Unsynced

SECTOR_BYTES = 512
_STRIPES = 16

_DataLoss = Callable[[DirtyFile, Content], Content]


@dataclass(frozen=True)
class PowerCut:
    index: int
    """The last operation before it."""
    loss: str
    """Such as "the unsynced `rename a to b` is undone". It is empty if nothing is lost, as in a kill."""
    state: FolderState

    def where_in(self, history: History) -> str:
        return f"after `{history.operations[self.index]}`, in which {self.loss or 'nothing is lost'}"


def moments(history: History, first: int = 0, last: int | None = None) -> list[int]:
    """The operations from `first` to `last` that are worth a power cut: all but those inside a run of writes
    to one file, and opens that change nothing."""
    operations = history.operations
    last = len(operations) - 1 if last is None else last
    found = []
    for index in range(first, last):
        this, following = operations[index : index + 2]
        goes_on = this.kind == following.kind == Kind.WRITE and this.node == following.node
        if this.seen and not goes_on and (this.changes or this.kind == Kind.SYNC):
            found.append(index)
    return [*found, last] if first <= last else []


def power_cuts(
    history: History, after: Iterable[int], given: Sequence[str] = (), singles: int = 12
) -> list[PowerCut]:
    """The distinct states that a power cut after any of those operations can leave, in order of time.

    For each operation these are: nothing lost; everything lost; all data lost, in each way; only the
    deletions kept; only the last change kept; and each of the `singles` newest names and files lost alone. A
    state that several operations share has the latest of them, when the most had been promised. The folders
    in `given` are taken to be on disk.
    """
    wanted, unsynced = set(after), Unsynced(history, given)
    found: dict[Hashable, PowerCut] = {}
    for index, _, state in unsynced.replay():
        if index in wanted:
            for loss, left in [("", dict(state)), *_losses(unsynced, index, singles)]:
                key = key_of(left)
                if key not in found or found[key].index < index:
                    found.pop(key, None)
                    found[key] = PowerCut(index, loss, left)
    return list(found.values())


def with_everything_lost(unsynced: Unsynced) -> FolderState:
    return _state(unsynced, (), _lose_all(unsynced, _as_synced))


def with_deletions_only(unsynced: Unsynced) -> FolderState:
    """Whatever destroys something has reached the disk, and nothing else has."""
    kept = unsynced.with_needs(change for change in unsynced.names if change.deletes)
    return _state(unsynced, kept, _lose_all(unsynced, _truncated))


def without_failed_syncs(history: History, last: int, keep_names: bool = False) -> FolderState:
    """The state after that operation, less only what failed syncs should have brought to the disk.

    Names may reach the disk with no sync. Try `keep_names` too, since to undo a deletion hides its harm.
    """
    unsynced, owed = Unsynced(history), set[NameChange]()
    for index, operation, _ in unsynced.replay():
        if operation.kind == Kind.SYNC and operation.error and not keep_names:
            owed |= {x for x in unsynced.names if any(operation.node in (None, at) for at, _ in x.slots)}
        if index == last:
            break
    names, entries = unsynced.names, unsynced.entries
    lost = _with_dependents(owed.intersection(names), unsynced)
    dropped = {node: file for node, file in unsynced.files.items() if file.dropped and node in entries}
    contents = {node: _after_failed_sync(file, entries[node].content) for node, file in dropped.items()}
    return _state(unsynced, names.keys() - lost, contents)


def _after_failed_sync(file: DirtyFile, content: Content) -> Content:
    """Some sectors may have been written. That is the worse case where they overwrite old data."""
    torn = _torn(replace(file, spans=file.dropped, dropped=[]), content) if file.truncated.size else content
    return file.without_writes(content, ()) if torn == content else torn


def _losses(unsynced: Unsynced, index: int, singles: int) -> Iterator[tuple[str, FolderState]]:
    names = unsynced.names
    yield "everything unsynced is lost", with_everything_lost(unsynced)
    yield "only the deletions reach the disk", with_deletions_only(unsynced)
    # Each content is made once, so that it is hashed once.
    losses = {words: _lose_all(unsynced, way) for words, way in _DATA_LOSSES.items()}
    for words, contents in losses.items():
        yield f"each unsynced file {words}", _state(unsynced, names, contents)
    last = unsynced.with_needs(change for change in names if change.index == index)
    earlier = {node: old for node, old in losses[_OLD].items() if unsynced.files[node].index < index}
    yield "only that operation reaches the disk", _state(unsynced, last, earlier)
    for change in list(reversed(names))[:singles]:
        kept = set(names) - _with_dependents([change], unsynced)
        yield f"the unsynced `{change.label}` is undone", _state(unsynced, kept, {})
    paths = {entry.node: name for name, entry in reversed(_state(unsynced, names, {}).items())}
    files = sorted(paths.keys() & unsynced.files, key=lambda node: (-unsynced.files[node].index, paths[node]))
    for node in files[:singles]:
        for words, contents in losses.items():
            yield f"the unsynced {paths[node]} {words}", _state(unsynced, names, {node: contents[node]})


def _with_dependents(changes: Iterable[NameChange], unsynced: Unsynced) -> set[NameChange]:
    lost = set(changes)
    for each in unsynced.names:
        if not lost.isdisjoint(each.needs):
            lost.add(each)
    return lost


def _as_synced(file: DirtyFile, content: Content) -> Content:
    return file.without_writes(content) if file.on_disk is None else file.on_disk


def _truncated(file: DirtyFile, content: Content) -> Content:
    return file.without_writes(content) if file.on_disk is None else file.truncated


def _torn(file: DirtyFile, content: Content) -> Content:
    """Every other stripe of sectors is written, so that no large part of the file is whole."""
    start = min((start for start, _ in file.spans), default=0) // SECTOR_BYTES * SECTOR_BYTES
    stop = min(max((stop for _, stop in file.spans), default=0), content.size)
    width = max((stop - start) // (_STRIPES * SECTOR_BYTES), 1) * SECTOR_BYTES
    return file.without_writes(content, [(at, at + width) for at in range(start + width, stop, 2 * width)])


_OLD = "loses its writes"
_DATA_LOSSES: dict[str, _DataLoss] = {
    _OLD: _as_synced,
    "is truncated, and loses its writes": _truncated,
    "has its new size, but not its new bytes": DirtyFile.without_writes,
    "is only partly written": _torn,
}


def _lose_all(unsynced: Unsynced, way: _DataLoss) -> dict[int, Content]:
    files, entries = unsynced.files, unsynced.entries
    return {node: way(file, entries[node].content) for node, file in files.items() if node in entries}


def _state(unsynced: Unsynced, kept: Collection[NameChange], contents: dict[int, Content]) -> FolderState:
    """The folder with the other changes of names undone, and with those contents in place of the files'."""
    undone: dict[Slot, int | None] = {}
    for change in reversed(unsynced.names):
        if change not in kept:
            undone |= {slot: before for slot, (before, _) in change.slots.items()}
    folders: dict[int, dict[str, int | None]] = {}
    for (folder, base), node in undone.items():
        folders.setdefault(folder, {})[base] = node
    state, pending = {}, [("", ROOT_NODE)]
    while pending:
        path, folder = pending.pop()
        for base, node in (unsynced.folders.get(folder, {}) | folders.get(folder, {})).items():
            if node is not None:
                entry = unsynced.entries[node]
                state[path + base] = replace(entry, content=contents[node]) if node in contents else entry
                pending += [(f"{path}{base}/", node)] if entry.kind == "folder" else []
    return dict(sorted(state.items()))
