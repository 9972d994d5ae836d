"""Writes a history, and keeps the folder's state up to date with it."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Protocol

from trainconform.faults.content import ContentStore
from trainconform.faults.history import TEMPORARY, History, Operation
from trainconform.faults.state import FolderState, is_under, resolve
from trainconform.faults.write_faults import WriteFault


class Watcher(Protocol):
    """Is shown each operation and each open for reading, while the caller is paused."""

    def see(self, operation: Operation) -> None: ...

    def see_read(self, name: str, thread: int) -> None: ...

    def finish(self) -> None: ...


class HistoryWriter:
    def __init__(
        self,
        root: Path,
        start: FolderState,
        store: ContentStore,
        fault: WriteFault | None = None,
        temporary: Path | None = None,
        inputs: Collection[str] = (),
    ) -> None:
        """`root` has no symbolic link in it, and holds `start`, and `inputs`, which are not recorded."""
        self.history = History(root, start)
        self.state = dict(start)
        self.root, self.store, self.fault = root, store, fault
        self.watcher: Watcher | None = None
        self.rank: int | None = None
        """Whose calls are being read, if each rank has a tracer of its own."""
        self.rank_of: Callable[[int], int | None] = lambda thread: None
        """Finds the rank otherwise."""
        self._temporary, self.inputs = temporary, inputs
        self._changed: set[str] = set()

    def name_of(self, path: str) -> str | None:
        """The path relative to the folder, or None if it is outside."""
        root = str(self.root)
        return path[len(root) + 1 :] or "." if is_under(path, root) else None

    def shown(self, path: str) -> str | None:
        """Like `name_of`, but it also names paths in the temporary folder."""
        if self._temporary and is_under(path, str(self._temporary)):
            return TEMPORARY + path.removeprefix(str(self._temporary))
        return self.name_of(path)

    def add(self, operation: Operation, pid: int) -> None:
        operation.replaced = {name: self.state[name] for name in operation.changes if name in self.state}
        operation.rank = self.rank_of(pid) if self.rank is None else self.rank
        operation.apply_to(self.state)
        self.history.operations.append(operation)
        self._changed |= operation.changes.keys()
        if self.fault:
            self.fault.see(operation, pid, self.root, self.state)
        if self.watcher:
            self.watcher.see(operation)

    def add_read(self, name: str) -> None:
        """`name` may lead through links."""
        reached, links = resolve(self.state, name, self.root)
        for each in filter(None, [*links, reached]):
            entry = self.history.start.get(each)
            if entry and entry.kind != "folder" and each not in self._changed:
                self.history.reads.setdefault(each, len(self.history.operations))
