"""Replays a history to find where an old checkpoint is removed before a newer one is on disk.

The filesystem model is that of `power_cuts`. A folder that every checkpoint reaches through the same symbolic
link is treated as a mounted volume: neither the link nor the path to its target needs a sync.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from trainconform.faults.content import Content
from trainconform.faults.history import History, Kind, Operation
from trainconform.faults.power_cuts import with_deletions_only
from trainconform.faults.state import FolderState, is_under, resolve, with_content
from trainconform.faults.unsynced import Unsynced, path_and_parents


@dataclass(frozen=True)
class Checkpoint:
    done: int
    """The index of its save's last operation."""
    names: Collection[str]
    """The files and links that a restart from it needs, as they are named at that point."""


@dataclass(frozen=True)
class Exposure:
    """A moment at which a power cut could lose both an old checkpoint and every newer one."""

    index: int
    """The operation that deletes, replaces or overwrites the old file."""
    number: int
    """The old checkpoint's place in the list, from 1."""
    old: str
    risks: dict[str, str]
    """What is wrong with each file of the newer checkpoint."""
    after_power_cut: FolderState


@dataclass(frozen=True)
class _CheckpointFile:
    name: str
    node: int
    finished: int
    """The operation after which it is complete and has its name."""
    folders: frozenset[int]


class Durability:
    """Judges one history. `checkpoints` are oldest first."""

    def __init__(
        self, history: History, checkpoints: Sequence[Checkpoint], given: Sequence[str] = ()
    ) -> None:
        """The folders in `given` are taken to be on disk."""
        self._history = history
        self._checkpoints = checkpoints
        self._files = _files_of(history, checkpoints)
        self.volumes = [*given, *self._linked_folders()]
        self._holders: dict[int, list[tuple[int, _CheckpointFile]]] = defaultdict(list)
        for place, files in enumerate(self._files):
            for file in files:
                self._holders[file.node].append((place, file))

    def _linked_folders(self) -> list[str]:
        """The links to folders that all checkpoints share, and those folders."""
        state = self._history.state_after(self._checkpoints[-1].done)
        shared = {file.node for file in self._files[0]} & {file.node for file in self._files[-1]}
        found = []
        for name, entry in state.items():
            target = resolve(state, name, self._history.root)[0] if entry.node in shared else None
            if entry.kind == "link" and target and target in state and state[target].kind == "folder":
                found += [name, target]
        return found

    def drops_a_checkpoint(self) -> bool:
        destroyed = (each for step in self._history.replay() for each in self._destroyed_by(*step))
        return any(place < len(self._files) - 1 for _, place, _ in destroyed)

    def exposures(self) -> Iterator[Exposure]:
        unsynced, gone = Unsynced(self._history, self.volumes), set()
        for index, operation, state in unsynced.replay():
            for name, place, old in self._destroyed_by(index, operation, state):
                gone.add(old)
                harmless = self._harmless(operation, place, old)
                # An overwrite destroyed the old bytes while it is still under way.
                done = index - (operation.kind == Kind.WRITE)
                # The save that is under way, or the last.
                begun = place + 1 + sum(each.done < index for each in self._checkpoints[place + 1 : -1])
                later = {}
                for at, files in enumerate(self._files[place + 1 :], place + 1):
                    required = _required_files(files, index, operation, state, name) if at == begun else files
                    later[at] = self._risks(required, done, state, unsynced, harmless)
                    later[at] |= {file.name: "was gone" for file in gone.intersection(files)}
                    if not later[at]:
                        break
                if later and all(later.values()):
                    yield Exposure(index, place + 1, name, later[begun], self._at_worst(index, unsynced))

    def risks_to(self, number: int) -> dict[int, dict[str, str]]:
        """After each operation, what a power cut could do to the checkpoint of that number, from 1."""
        unsynced, risks = Unsynced(self._history, self.volumes), {}
        for index, operation, state in unsynced.replay():
            if not operation.error:
                risks[index] = self._risks(self._files[number - 1], index, state, unsynced, set())
        return risks

    def _destroyed_by(
        self, index: int, operation: Operation, state: FolderState
    ) -> Iterator[tuple[str, int, _CheckpointFile]]:
        """The files of finished checkpoints that the operation deletes, overwrites or replaces."""
        for name, before in operation.replaced.items():
            if operation.kind == Kind.RENAME and name not in state and is_under(name, operation.source):
                continue
            if operation.kind == Kind.WRITE and operation.span and operation.span[0] >= before.size:
                continue  # it appends
            holders = [
                (file.name == name, place, file)
                for place, file in self._holders.get(before.node, [])
                if self._checkpoints[place].done < index
            ]
            if holders:
                yield name, *max(holders, key=lambda each: (each[1], each[0]))[1:]

    def _harmless(self, operation: Operation, place: int, old: _CheckpointFile) -> set[int]:
        """The nodes that a name of the new checkpoint can safely revert to in a power cut."""
        is_rename = operation.kind in (Kind.RENAME, Kind.EXCHANGE)
        kept = [file for files in self._files[place + (not is_rename) :] for file in files]
        nodes = {node for file in kept for node in (file.node, *file.folders)}
        return nodes | {old.node} if operation.kind == Kind.REMOVE else nodes

    def _risks(
        self,
        files: list[_CheckpointFile],
        index: int,
        state: FolderState,
        unsynced: Unsynced,
        harmless: set[int],
    ) -> dict[str, str]:
        names = {entry.node: name for name, entry in state.items()}
        risks = {}
        for file in files:
            has_its_name = file.name in state and state[file.name].node == file.node
            name = file.name if has_its_name else names.get(file.node)
            if index < file.finished:
                risks[file.name] = "was not complete yet" if name else "did not exist yet"
            elif name is None:
                risks[file.name] = "was gone"
            elif file.node in unsynced.files:
                risks[file.name] = "was not synced"
            elif step := next(
                (at for at in path_and_parents(name) if _may_be_lost(unsynced.held_by(at, state), harmless)),
                "",
            ):
                risks[step] = "was in a folder that was not synced"
        return risks

    def _at_worst(self, index: int, unsynced: Unsynced) -> FolderState:
        """What a power cut leaves if only the deletions reach the disk.

        If the operation begins an overwrite, zeros stand for every way in which that can be torn: they are
        wherever the file is written before its next sync.
        """
        left, overwrite = with_deletions_only(unsynced), self._history.operations[index]
        name = next((name for name, entry in left.items() if entry.node == overwrite.node), None)
        if overwrite.kind != Kind.WRITE or name is None:
            return left
        file = unsynced.files.get(left[name].node)
        spans = list(file.spans) if file else []
        for operation in self._history.operations[index:]:
            if operation.kind == Kind.SYNC and operation.node in (None, overwrite.node):
                break
            spans += [operation.span] if operation.node == overwrite.node and operation.span else []
            if operation.synced:
                break
        content = left[name].content
        spans = [(start, min(stop, content.size)) for start, stop in spans]
        return with_content(left, name, content.patched(Content(), spans))


def _may_be_lost(held: list[int | None], harmless: set[int]) -> bool:
    first = next((at for at, node in enumerate(held[:-1]) if node in harmless), None)
    return bool(held) and (first is None or None in held[first:])


def _required_files(
    files: list[_CheckpointFile], index: int, operation: Operation, state: FolderState, name: str
) -> list[_CheckpointFile]:
    """If a rename puts one of a save's files in the old file's place, the others may be still to come."""
    if operation.kind not in (Kind.RENAME, Kind.EXCHANGE) or name not in state:
        return files
    node = state[name].node
    # A link or a pointer may be made more than once in a save.
    files = [
        replace(file, node=node, finished=index)
        if file.name == name and file.node != node and file.finished > index
        else file
        for file in files
    ]
    if not any(file.node == node for file in files):
        return files
    return [file for file in files if file.finished <= index or file.name == name]


def _files_of(history: History, checkpoints: Sequence[Checkpoint]) -> list[list[_CheckpointFile]]:
    found: list[list[_CheckpointFile]] = []
    state, changed, position = dict(history.start), dict.fromkeys(history.start, -1), 0
    for checkpoint in checkpoints:
        for index in range(position, checkpoint.done + 1):
            history.operations[index].apply_to(state)
            changed |= dict.fromkeys(history.operations[index].changes, index)
        position = max(position, checkpoint.done + 1)
        found.append([])
        for name in filter(state.__contains__, checkpoint.names):
            folders = frozenset(state[parent].node for parent in path_and_parents(name)[1:])
            found[-1].append(_CheckpointFile(name, state[name].node, changed[name], folders))
    return found
