"""One run of the user's command, as plain data."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any

from trainconform.audit.values.comparison import RunFiles
from trainconform.faults.history import History
from trainconform.faults.recorders.history_writer import Watcher
from trainconform.faults.state import FolderState
from trainconform.faults.write_faults import Trigger, WriteFault
from trainconform.harness.processes import describe_exit
from trainconform.stores import Fault, Request

SCRATCH_PREFIX = "trainconform-audit-"
STORE = "store"
"""The folder, in the scratch folder, in which all workers keep what their runs write."""
FOLDER = "out"
"""The name of `{out}`. Its parent is recorded, so that a sibling such as `{out}.tmp` is seen too."""


class Placement(Enum):
    """Which of a run's folders is on a different filesystem from the audit's scratch folder."""

    TEMPORARY = auto()
    OUTPUT = auto()
    NEITHER = auto()


@dataclass(frozen=True)
class View:
    """How the private copy of the current folder differs from the user's. The names are relative to it."""

    hidden: frozenset[str] = frozenset()
    """The outputs of earlier runs, which are left out."""
    opened: frozenset[str] = frozenset()
    """The folders that the command writes in, and that would otherwise be links."""
    tracked: frozenset[str] = frozenset()
    """The files that the command needs and also changes. They are part of each state."""


@dataclass
class InputsUsed:
    """What a run did to the user's files, in the private copy."""

    present: frozenset[str] = frozenset()
    read: dict[str, None] = field(default_factory=dict)
    changed: set[str] = field(default_factory=set)
    updated: list[str] = field(default_factory=list)
    """Those of `changed` that it did not simply overwrite."""
    opened: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class LocalFiles:
    """What a run on an object store wrote in its private copy of the current folder."""

    root: Path
    made: frozenset[str]
    left: FolderState

    @classmethod
    def of(cls, history: History) -> "LocalFiles":
        changed = {name for each in history.operations for name, entry in each.changes.items() if entry}
        left = {name: entry for name, entry in history.end.items() if name in changed}
        return cls(history.root, frozenset(changed - history.start.keys()), left)


@dataclass(frozen=True)
class Imports:
    """What a warm process has imported."""

    libraries: list[tuple[str, dict[str, str]]]
    """In order, each with the environment variables that the job had set by then."""
    origins: dict[str, str]
    """The file of each of the job's top-level modules."""


@dataclass(frozen=True)
class WarmRank:
    """How the launcher started a rank in the first run, and what that imported."""

    command: list[str]
    variables: dict[str, str]
    imports: Imports


@dataclass(frozen=True)
class WarmStart:
    """What runs are forked from."""

    command: Imports | None
    """None if the command itself is started anew, as mpiexec is."""
    ranks: dict[int, WarmRank]
    root: Path
    """The recorded folder in the ranks' commands and variables."""


@dataclass(frozen=True)
class SlowRank:
    """During one save, that rank waits at its file operations until the job is idle."""

    rank: int
    begin: Trigger
    end: Trigger
    patterns: frozenset[str]
    """Of the names that the save changes."""
    victim: int | None = None
    """The rank to kill, once the slow one has waited after opening a file with the pattern `kill_at`."""
    kill_at: str = ""


@dataclass(frozen=True)
class Hold:
    """A wait of the slow rank."""

    where: str
    operations: int
    """How many file operations came before it ended."""


class Source(Enum):
    """What a run can be seen to do."""

    OPERATION = auto()
    OUTPUT = auto()
    STEP = auto()


@dataclass(frozen=True)
class Mark:
    """By `seconds`, the run had made `count` file operations, lines of output or optimizer steps."""

    source: Source
    count: int
    seconds: float
    operations: int
    text: str = ""


@dataclass(frozen=True)
class Sigterm:
    """When to send it: `seconds` after an operation, the opening of a file, or a count of lines or steps."""

    grace: float
    operation: Trigger | None = None
    read: str = ""
    source: Source | None = None
    count: int = 0
    seconds: float = 0.0


@dataclass
class Termination:
    """When a run was sent SIGTERM, and what followed."""

    seconds: float
    operations: int
    is_handled: bool
    """Some process catches, ignores or blocks it."""
    is_fatal: bool
    """The process whose file operation it followed does not."""
    delay: float = 0.0
    """Until the last process ended, less the time spent waiting for a core or for the recorder."""
    has_ended: bool = False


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
    sigterm: Sigterm | None = None
    what: str = ""
    """Names the run in the progress."""
    latest: str = ""
    """The name that `{latest}` stands for."""
    view: View = field(default_factory=View)
    warm: WarmStart | None = None
    slow: SlowRank | None = None
    outage: Fault | None = None
    page_size: int | None = None
    """Of an object store's listings."""
    report_imports: bool = False
    worker: int = 0
    """A state may contain the paths of the worker that made it, so it must be restarted there."""
    parallel: bool = False
    """Whether other runs went on at the same time."""
    limit: Callable[["CommandRun"], int | None] | None = None
    """For `--saves`: how many of the run's operations count, once it has got that far."""
    results: Callable[[History], FolderState] | None = None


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
    folder: Path
    """The worker's folder, which holds the recorded one."""
    arguments: list[str]
    """The command as it ran, without `--resume-args`."""
    status: int | None = None
    """The exit status, or None if it timed out."""
    seconds: float = 0.0
    output: str = ""
    pids: set[int] = field(default_factory=set)
    """The processes that the recorder saw. Empty if it could not see the command at all."""
    results: FolderState = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    inputs: InputsUsed = field(default_factory=InputsUsed)
    server: str = ""
    """The object store's, with its version."""
    requests: list[Request] = field(default_factory=list)
    local: LocalFiles | None = None
    """On an object store, `history` is the bucket's, and this tells of the disk."""
    is_cut: bool = False
    """Whether `--saves` ended it."""
    memory: int = 0
    """The most bytes that its processes were seen to hold."""
    cpu_seconds: float = 0.0
    holds: list[Hold] = field(default_factory=list)
    rank_was_killed: bool = False
    """If so, that was at the end of the last hold."""
    marks: list[Mark] = field(default_factory=list)
    termination: Termination | None = None
    pauses: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    """For each file operation, the seconds that the command spent on other things before it."""

    def cut_after(self, operations: int) -> None:
        """Make it a run that ended normally after that many file operations."""
        del self.history.operations[operations:]
        self.events = [each for each in self.events if each.operations <= operations]
        self.status, self.is_cut = 0, True

    @property
    def local_root(self) -> Path:
        return (self.local or self.history).root

    @property
    def ranks(self) -> list[int]:
        """Those that changed a file, and in the first run all that run Python. Empty for one process."""
        started = {each.data[0] for each in self.events if each.kind == "rank"}
        return sorted(started | {each.rank for each in self.history.operations if each.rank is not None})

    @property
    def proxies(self) -> set[int]:
        """The processes that only connect a warm rank to its launcher."""
        return {each.pid for each in self.events if each.kind == "proxy"}

    @property
    def ending(self) -> str:
        if self.status is None:
            return f"had not ended after {self.seconds:.0f} s"
        return describe_exit(self.status)

    def for_comparison(self, files: FolderState | None = None) -> RunFiles:
        """The given files, by default the results, with the run's times, pids and folder."""
        contents = {name: entry.content for name, entry in (self.results if files is None else files).items()}
        return RunFiles(contents, self.began, self.began + self.seconds, self.pids, str(self.folder))
