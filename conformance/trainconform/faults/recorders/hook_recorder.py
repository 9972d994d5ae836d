"""Records a Python process without strace. The hook says when to scan the folder for changes."""

import os
import socket
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

import psutil

from trainconform.faults.content import Content, changed_span
from trainconform.faults.history import Kind, Operation
from trainconform.faults.recorders.history_writer import HistoryWriter
from trainconform.faults.state import DirEntry, FolderState, is_under, listing, read_entry
from trainconform.faults.write_faults import FullDisk

_HOOK = Path(__file__).with_name("hook")
_MAX_MESSAGE = 8192


class HookRecorder:
    status = None
    is_in_a_call = False

    def __init__(self, writer: HistoryWriter, scratch: Path) -> None:
        self.pids: set[int] = set()
        self._writer = writer
        self._scratch = os.open(scratch, os.O_RDONLY)
        # A socket's path must be short, and the scratch folder's need not be.
        self.address = f"/proc/{os.getpid()}/fd/{self._scratch}/hook"
        Path(self.address).unlink(missing_ok=True)
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(self.address)
        self._listener.listen(128)
        self._pid = 0
        self._open: set[str | None] = set()
        self._cached: dict[tuple[int, ...], DirEntry] = {}
        self._numbers = count(max((entry.node for entry in writer.state.values()), default=0) + 1)
        real = listing(writer.root)
        self._nodes = {real[name].st_ino: entry.node for name, entry in writer.state.items() if name in real}

    def wrap(self, arguments: list[str], environment: dict[str, str]) -> list[str]:
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_HOOK), environment.get("PYTHONPATH")]))
        environment["TRAINCONFORM_RECORDER"] = f"{self.address}\n{self._writer.root}"
        return arguments

    def prepare_child(self) -> None:
        """The environment says all that the hook needs."""

    def attach(self, pid: int) -> None:
        """The process installs the hook itself."""

    def fileno(self) -> int:
        return self._listener.fileno()

    def handle_events(self) -> None:
        writer = self._writer
        with self._listener.accept()[0] as caller:
            try:
                pid, _, read = os.fsdecode(caller.recv(_MAX_MESSAGE)).partition(" ")
                self._pid = int(pid)
                self.pids.add(self._pid)
                self._scan()
                writer.add_read(writer.name_of(read) or "")
                is_fatal = isinstance(writer.fault, FullDisk) and writer.fault.fatal
                caller.send(b"fatal" if is_fatal else b"on")
            except (ConnectionError, ProcessLookupError, ValueError):
                pass  # it was killed meanwhile

    def finish(self, all_exited: bool = True) -> None:
        if self._writer.fault and not self._writer.fault.active:
            self._writer.fault = None  # no process is left to inject it into
        self._cached.clear()
        self._scan()

    def close(self) -> None:
        self._listener.close()
        Path(self.address).unlink(missing_ok=True)
        os.close(self._scratch)

    def _scan(self) -> None:
        operations = _operations_between(self._writer.state, self._read_state(), self._open)
        self._open = set()
        with suppress(psutil.Error):
            files = psutil.Process(self._pid).open_files() if self._pid else []
            self._open = {self._writer.name_of(each.path) for each in files if each.mode != "r"}
        for operation in operations:
            operation.seen = operation is operations[-1]
            self._writer.add(operation, self._pid)

    def _read_state(self) -> FolderState:
        root, state, nodes = self._writer.root, {}, {}
        real = listing(root)
        # File times may be in whole seconds. So cache an entry only once the filesystem's clock has moved on.
        now = max((status.st_ctime_ns for status in real.values()), default=0)
        for name, status in real.items():
            stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            with suppress(FileNotFoundError):
                if entry := self._cached.get(stamp) or read_entry(root / name, status, self._writer.store):
                    nodes[status.st_ino] = self._nodes.setdefault(status.st_ino, next(self._numbers))
                    state[name] = replace(entry, node=nodes[status.st_ino])
                    if status.st_ctime_ns < now:
                        self._cached[stamp] = entry
        self._nodes = nodes
        return state


def _operations_between(
    before: FolderState, after: FolderState, were_open: set[str | None]
) -> list[Operation]:
    vanished = {(entry.node, entry): name for name, entry in before.items() if name not in after}
    operations: list[Operation] = []
    for name, entry in after.items():
        old = before.get(name)
        is_same_file = old is not None and old.node == entry.node and old.kind == entry.kind
        if old and is_same_file and old == entry and (old.mtime_ns == entry.mtime_ns or not old.size):
            continue
        if source := vanished.pop((entry.node, entry), None):
            outer = next((each for each in operations if each.source and is_under(source, each.source)), None)
            if outer is None:
                operations.append(outer := Operation(Kind.RENAME, name, source))
            outer.changes |= {source: None, name: entry}
        elif entry.kind != "file" or (not is_same_file and _has_another_name(entry, name, before)):
            operations.append(
                Operation(Kind.MKDIR if entry.kind == "folder" else Kind.LINK, name, changes={name: entry})
            )
        elif (
            old and is_same_file and old.size <= entry.size and (name in were_open or _has_grown(old, entry))
        ):
            operations += _overwrite(name, old, entry)
        else:
            empty = replace(entry, content=Content())
            operations.append(Operation(Kind.CREATE, name, node=entry.node, changes={name: empty}))
            if entry.size:
                operations.append(Operation(Kind.WRITE, name, node=entry.node, changes={name: entry}))
    return operations + [
        Operation(Kind.REMOVE, name, changes={name: None}) for name in reversed(vanished.values())
    ]


def _has_another_name(entry: DirEntry, name: str, state: FolderState) -> bool:
    return any(each.node == entry.node and each == entry for other, each in state.items() if other != name)


def _has_grown(old: DirEntry, new: DirEntry) -> bool:
    return old.size < new.size and new.content.starts_with(old.content)


def _overwrite(name: str, old: DirEntry, new: DirEntry) -> list[Operation]:
    span = changed_span(old.content, new.content)
    if span is None:
        return []
    entry = replace(new, content=old.content.followed_by(new.content, span[0], span[2]))
    return [Operation(Kind.WRITE, name, node=new.node, span=(span[0], span[2]), changes={name: entry})]
