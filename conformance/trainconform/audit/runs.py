"""One run of the user's command, as plain data."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from trainconform.audit.values.comparison import RunFiles
from trainconform.faults.history import History
from trainconform.faults.recorders.history_writer import Watcher
from trainconform.faults.state import FolderState
from trainconform.faults.write_faults import WriteFault
from trainconform.harness.processes import describe_exit

FOLDER = "out"
"""The name of `{out}`. Its parent is recorded, so that a sibling such as `{out}.tmp` is seen too."""


class Placement(Enum):
    """Which of a run's folders is on a different filesystem from the audit's scratch folder."""

    TEMPORARY = auto()
    OUTPUT = auto()
    NEITHER = auto()


@dataclass(frozen=True)
class RunSpec:
    start: FolderState
    timeout: float
    placement: Placement
    resume: bool = False
    """Whether to add `--resume-args` to the command."""
    watch_mmap: bool = True
    fault: WriteFault | None = None
    watcher: Watcher | None = None


@dataclass(frozen=True)
class Event:
    """Something that the agent saw inside one of the command's Python processes."""

    kind: str
    pid: int
    data: Any
    operations: int
    """How many file operations came before it."""
    seconds: float
    """Since the run began."""


@dataclass(eq=False)
class CommandRun:
    spec: RunSpec
    history: History
    worker: int
    began: float
    """As `time.time()` gives it."""
    cross_filesystem: bool
    """Whether `{out}` and TMPDIR were on different filesystems."""
    status: int | None = None
    """The exit status, or None if it timed out."""
    seconds: float = 0.0
    output: str = ""
    pids: set[int] = field(default_factory=set)
    """The processes that the recorder saw. Empty if it could not see the command at all."""
    results: FolderState = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)

    @property
    def ending(self) -> str:
        if self.status is None:
            return f"had not ended after {self.seconds:.0f} s"
        return describe_exit(self.status)

    def for_comparison(self, files: FolderState | None = None) -> RunFiles:
        """The given files, by default the results, with the run's times, pids and folder."""
        contents = {name: entry.content for name, entry in (self.results if files is None else files).items()}
        return RunFiles(
            contents, self.began, self.began + self.seconds, self.pids, str(self.history.root.parent)
        )
