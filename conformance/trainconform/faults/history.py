"""What one run did to a folder, as plain data. Every state of the folder follows from it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from trainconform.faults.state import DirEntry, FolderState
from trainconform.faults.strace import SystemCall

ROOT_NODE = 0
TEMPORARY = "$TMPDIR"
"""The prefix of names in the temporary folder. Operations on them do not change the state."""


class Kind(StrEnum):
    CREATE = "create"
    """An open that leaves the file empty."""
    APPEND = "open to append to"
    UPDATE = "open to update"
    WRITE = "write"
    RESIZE = "resize"
    RENAME = "rename"
    EXCHANGE = "exchange"
    LINK = "link"
    MKDIR = "make the folder"
    REMOVE = "delete"
    SYNC = "sync"
    UPLOAD = "upload"
    """On an object store: the start of an upload in parts, a part, or an abort."""


@dataclass
class Operation:
    kind: Kind
    name: str
    source: str = ""
    """The old name in a rename. It is absolute if it is outside the folder."""
    node: int | None = None
    """The file that is opened, written or synced. In a sync, None means the whole filesystem."""
    span: tuple[int, int] | None = None
    """The bytes that are written, or those of a memory map that are synced."""
    call: SystemCall | None = None
    """None if the operation was inferred from the files. The order of a write's bytes is then not known."""
    rank: int | None = None
    """The rank that made it, in a job that has several."""
    error: str = ""
    """Such as ENOSPC."""
    synced: bool = False
    """The write was on disk when it returned."""
    unsynced: frozenset[int] = frozenset()
    """The unsynced files that it moves or links in from outside the folder."""
    seen: bool = True
    """False if the folder was not seen just after it, so that the state there is a guess."""
    changes: dict[str, DirEntry | None] = field(default_factory=dict)
    replaced: dict[str, DirEntry] = field(default_factory=dict)
    """The previous entries of the changed names."""
    times: dict[str, DirEntry] = field(default_factory=dict)
    """Entries in which only the mtime or the mode changed."""
    request: str = ""
    """On an object store, the request that it stands for, such as "PUT last.pt"."""

    def __str__(self) -> str:
        if self.request:
            return self.request
        if self.kind == Kind.RENAME:
            return f"rename {self.source} to {self.name}"
        if self.kind == Kind.EXCHANGE:
            return f"exchange {self.source} and {self.name}"
        return f"{self.kind} {self.name}"

    @property
    def file(self) -> int | str:
        """Tells files apart. One in the temporary folder has no node."""
        return self.name if self.node is None else self.node

    @property
    def brings_content(self) -> bool:
        """It writes to a file in the folder, or moves one in from outside."""
        is_arrival = self.kind == Kind.RENAME and self.source.startswith(("/", TEMPORARY))
        return bool(self.changes) and (self.kind == Kind.WRITE or is_arrival)

    def apply_to(self, state: FolderState) -> None:
        for name, entry in self.changes.items():
            if entry is None:
                state.pop(name, None)
            else:
                state[name] = entry
        state.update(self.times)


@dataclass
class History:
    root: Path
    start: FolderState
    operations: list[Operation] = field(default_factory=list)
    reads: dict[str, int] = field(default_factory=dict)
    """The files of `start` that were opened to read before any change, and the links that were followed;
    each with the number of operations before that."""
    blind_spots: list[str] = field(default_factory=list)
    """Changes that no operation explains. No clause may pass on a history that has any."""
    partial: str = ""
    """Why the recorder could not see native code and syncs, or "" if it could."""
    uses_mmap: bool = False
    """A file of the folder was mapped into memory for writing."""
    uses_async_io: bool = False
    """The run set up io_uring or Linux AIO, whose writes and syncs strace cannot see."""
    main_thread: int = 0
    calls: Counter[tuple[int, str]] = field(default_factory=Counter)
    """How often each thread made each system call, on any file."""
    out_of_space: str = ""
    """A file that could not be written because its disk really was full."""
    written_elsewhere: list[str] = field(default_factory=list)

    @property
    def end(self) -> FolderState:
        return self.state_after(len(self.operations) - 1)

    def state_after(self, index: int) -> FolderState:
        state = dict(self.start)
        for operation in self.operations[: index + 1]:
            operation.apply_to(state)
        return state

    def replay(self) -> Iterator[tuple[int, Operation, FolderState]]:
        """Each operation that succeeded, with the state after it. That is one dict, changed in place."""
        state = dict(self.start)
        for index, operation in enumerate(self.operations):
            operation.apply_to(state)
            if not operation.error:
                yield index, operation, state
