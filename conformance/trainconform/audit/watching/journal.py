"""Collects what a watcher sees of one run."""

from pathlib import Path

from trainconform.audit.mishaps import Mishap
from trainconform.audit.runs import TEMPORARY, Kind, Operation, Run
from trainconform.audit.states import State, Store


class Journal:
    def __init__(self, run: Run, root: Path, temporary: Path, store: Store, mishap: Mishap | None) -> None:
        self.run = run
        self.root = root
        self.mishap = mishap
        self.state: State = run.start
        """The latest that was seen."""
        self._prefixes = {f"{root}/": "", f"{temporary}/": f"{TEMPORARY}/"}
        self._store = store
        self._changed: set[str] = set()

    def name_of(self, path: Path | str) -> str | None:
        """None outside the scratch folders."""
        text = f"{path}/"
        for prefix, shown in self._prefixes.items():
            if text.startswith(prefix):
                return (shown + text.removeprefix(prefix)).rstrip("/") or "."
        return None

    def look(self) -> State:
        self.state = self._store.take()
        return self.state

    def add_read(self, name: str) -> None:
        entry = self.run.start.get(name)
        if entry and entry.kind == "file" and name not in self._changed:
            self.run.read.add(name)

    def add(self, operation: Operation, pid: int) -> None:
        self.run.operations.append(operation)
        if operation.kind in (Kind.CREATE, Kind.WRITE, Kind.RENAME) and not operation.error:
            self._changed.add(operation.name)
        if self.mishap:
            self.mishap.see(operation, pid, self.root)
            if self.mishap.struck and self.run.struck_at is None:
                self.run.struck_at = len(self.run.operations)
