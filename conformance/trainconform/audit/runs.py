"""One run of the user's command, as plain data."""

from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from trainconform.audit.states import State
from trainconform.faults.strace import Call
from trainconform.harness.processes import describe_exit

FOLDER = "out"
"""What `{out}` is called. States and operations are of its parent, so `{out}.tmp` is seen too."""
TEMPORARY = "$TMPDIR"
MEMORY_MAP = "a memory map"


class Kind(StrEnum):
    CREATE = "create"
    """An open that leaves the file empty."""
    APPEND = "open to append to"
    UPDATE = "open to update"
    WRITE = "write"
    RENAME = "rename"
    LINK = "link"
    MKDIR = "make the folder"
    REMOVE = "delete"
    SYNC = "sync"


@dataclass
class Operation:
    kind: Kind
    name: str
    source: str = ""
    """Of a rename or a link. Absolute if it is outside the scratch folders."""
    error: str = ""
    call: Call | None = None
    state: State | None = None
    """The folder just afterwards, in a recorded run. Most writes of a large file have none."""

    def __str__(self) -> str:
        if self.kind == Kind.RENAME:
            return f"rename {self.source} to {self.name}"
        return f"{self.kind} {self.name}"


@dataclass
class Run:
    root: Path
    start: State
    end: State = field(default_factory=dict)
    status: int | None = None
    """None if it had to be stopped."""
    seconds: float = 0.0
    output: str = ""
    operations: list[Operation] = field(default_factory=list)
    read: set[str] = field(default_factory=set)
    """The files of `start` that it opened to read before it changed them."""
    written_elsewhere: list[str] = field(default_factory=list)
    results: State = field(default_factory=dict)
    watched: bool = False
    """Whether its file operations could be seen at all."""
    struck_at: int | None = None
    """How many operations there had been when its mishap struck."""

    @property
    def ending(self) -> str:
        if self.status is None:
            return f"had not ended after {self.seconds:.0f} s"
        return describe_exit(self.status)

    def state_after(self, index: int) -> State:
        """The latest that was seen, up to that operation."""
        seen = (self.operations[at].state for at in range(index, -1, -1))
        return next((state for state in seen if state is not None), self.start)
