"""One run of the user's command, as plain data."""

from dataclasses import dataclass, field
from enum import Enum, auto

from trainconform.audit.values import Produced
from trainconform.faults.history import History
from trainconform.faults.state import FolderState
from trainconform.faults.write_faults import WriteFault
from trainconform.harness.processes import describe_exit

FOLDER = "out"
"""What `{out}` is called. States and operations are of its parent, so `{out}.tmp` is seen too."""


class Placement(Enum):
    """Which of a run's folders is on another filesystem than the audit's scratch folder."""

    TEMPORARY = auto()
    OUTPUT = auto()
    NEITHER = auto()


@dataclass(frozen=True)
class RunSpec:
    start: FolderState
    seconds: float
    placement: Placement
    resume: bool = False
    """With the resume arguments."""
    maps: bool = True
    """Watch memory maps, which costs time."""
    fault: WriteFault | None = None


@dataclass
class CommandRun:
    spec: RunSpec
    history: History
    worker: int
    status: int | None = None
    """None if it had to be stopped."""
    began: float = 0.0
    """By the wall clock."""
    seconds: float = 0.0
    output: str = ""
    pids: set[int] = field(default_factory=set)
    results: FolderState = field(default_factory=dict)
    watched: bool = False
    """Whether its file operations could be seen at all."""
    is_apart: bool = False
    """Whether `{out}` and the temporary folder were on different filesystems."""

    @property
    def ending(self) -> str:
        if self.status is None:
            return f"had not ended after {self.seconds:.0f} s"
        return describe_exit(self.status)

    def produced(self, files: FolderState | None = None) -> Produced:
        """Those files, or the results, for a comparison."""
        contents = {name: entry.content for name, entry in (self.results if files is None else files).items()}
        return Produced(
            contents, self.began, self.began + self.seconds, self.pids, str(self.history.root.parent)
        )
