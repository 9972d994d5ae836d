"""What one run did to a folder, as plain data. Every state of the folder follows from it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from trainconform.faults.state import Entry, FolderState

ROOT_NODE = 0
TEMPORARY = "$TMPDIR"
"""Operations in the temporary folder are named so. They change no state."""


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


@dataclass(frozen=True)
class SystemCall:
    name: str
    thread: int
    ordinal: int
    """Its number among its thread's calls of that name, as strace counts for `when=`."""


@dataclass
class Operation:
    kind: Kind
    name: str
    source: str = ""
    """Of a rename. Absolute if it is outside the folder."""
    node: int | None = None
    """Of the file that is opened, written or synced. A sync with none is of the whole filesystem."""
    span: tuple[int, int] | None = None
    """The bytes that are written, or those of a memory map that are synced."""
    call: SystemCall | None = None
    """None if the operation was inferred from the files. The order of a write's bytes is then not known."""
    error: str = ""
    """Such as ENOSPC."""
    synced: bool = False
    """The write was on disk when it returned."""
    unsynced: frozenset[int] = frozenset()
    """Files that it brings in from outside, and whose data was not synced."""
    seen: bool = True
    """False if the folder was not seen just after it, so that the state there is a guess."""
    changes: dict[str, Entry | None] = field(default_factory=dict)
    replaced: dict[str, Entry] = field(default_factory=dict)
    """What the changed names had before."""
    times: dict[str, Entry] = field(default_factory=dict)
    """Entries of which only the time or the mode has changed."""

    def __str__(self) -> str:
        if self.kind == Kind.RENAME:
            return f"rename {self.source} to {self.name}"
        if self.kind == Kind.EXCHANGE:
            return f"exchange {self.source} and {self.name}"
        return f"{self.kind} {self.name}"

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
    """Changes that no operation explains. Nothing passes on a history that has one."""
    partial: str = ""
    """If the recorder cannot see native code and syncs, why."""
    has_a_map: bool = False
    """A file of the folder was mapped into memory for writing."""
    has_a_ring: bool = False
    """The run has set up io_uring or Linux AIO, through which it may sync unseen."""
    main_thread: int = 0
    calls: Counter[tuple[int, str]] = field(default_factory=Counter)
    """How often each thread made each system call, on any file."""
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
