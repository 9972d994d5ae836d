"""Watches a Python command without strace. The hook says when to look, and operations are inferred."""

import os
import socket
from contextlib import suppress
from pathlib import Path

import psutil

from trainconform.audit.mishaps import FullDisk
from trainconform.audit.runs import Kind, Operation
from trainconform.audit.states import Entry, State
from trainconform.audit.watching.journal import Journal

_HOOK = Path(__file__).with_name("hook")
_LONGEST_MESSAGE = 8192


class PythonWatcher:
    status = None

    def __init__(self, journal: Journal, folder: Path, record: bool) -> None:
        self._journal = journal
        self._folder = os.open(folder, os.O_RDONLY)
        # A socket's path must be short, and the scratch folder's need not be.
        self._address = f"/proc/{os.getpid()}/fd/{self._folder}/hook"
        Path(self._address).unlink(missing_ok=True)
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(self._address)
        self._listener.listen(128)
        self._pid = 0
        self._open: set[str | None] = set()

    def fileno(self) -> int:
        return self._listener.fileno()

    def close(self) -> None:
        self._listener.close()
        os.close(self._folder)

    def wrap(self, arguments: list[str], environment: dict[str, str]) -> list[str]:
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_HOOK), environment.get("PYTHONPATH")]))
        environment["TRAINCONFORM_AUDIT"] = f"{self._address}\n{self._journal.root}"
        return arguments

    def prepare_child(self) -> None:
        """The environment says all that the hook needs."""

    def attend(self) -> None:
        journal = self._journal
        with self._listener.accept()[0] as caller:
            try:
                pid, _, read = os.fsdecode(caller.recv(_LONGEST_MESSAGE)).partition(" ")
                journal.run.watched, self._pid = True, int(pid)
                self._look()
                journal.add_read(journal.name_of(read) or "")
                is_fatal = isinstance(journal.mishap, FullDisk) and journal.mishap.fatal
                caller.send(b"fatal" if is_fatal else b"on")
            except (ConnectionError, ProcessLookupError, ValueError):
                pass  # it was killed meanwhile

    def finish(self) -> None:
        if self._journal.mishap and not self._journal.mishap.active:
            self._journal.mishap = None  # nobody is left to bring it on
        self._look()

    def _look(self) -> None:
        before = self._journal.state
        operations = _operations_between(before, self._journal.look(), self._open)
        self._open = set()
        with suppress(psutil.Error):
            files = psutil.Process(self._pid).open_files() if self._pid else []
            self._open = {self._journal.name_of(each.path) for each in files if each.mode != "r"}
        for operation in operations:
            operation.state = self._journal.state
            self._journal.add(operation, self._pid)


def _operations_between(before: State, after: State, were_open: set[str | None]) -> list[Operation]:
    vanished = {(entry.inode, entry): name for name, entry in before.items() if name not in after}
    operations = []
    moved: list[str] = []
    for name, entry in after.items():
        old = before.get(name)
        if old == entry and old.inode == entry.inode and (old.mtime_ns == entry.mtime_ns or not old.size):
            continue
        if source := vanished.pop((entry.inode, entry), None):
            if not any(source.startswith(f"{folder}/") for folder in moved):
                operations.append(Operation(Kind.RENAME, name, source))
            moved.append(source)
        elif old and old.inode == entry.inode and name in were_open and old.size <= entry.size:
            operations.append(Operation(Kind.WRITE, name))
        else:
            operations += [Operation(kind, name) for kind in _kinds_that_make(entry, old)]
    return operations + [Operation(Kind.REMOVE, name) for name in reversed(vanished.values())]


def _kinds_that_make(entry: Entry, old: Entry | None) -> list[Kind]:
    if entry.kind != "file":
        return [Kind.MKDIR if entry.kind == "folder" else Kind.LINK]
    is_same_file = old is not None and old.inode == entry.inode
    if old and is_same_file and old.size < entry.size and entry.read(old.size) == old.read():
        return [Kind.WRITE]
    return [Kind.CREATE, Kind.WRITE] if entry.size else [Kind.CREATE]
