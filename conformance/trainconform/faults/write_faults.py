"""Makes a run's writes fail, at an operation chosen from the history of an uninterrupted run."""

import resource
import stat
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from trainconform.faults.history import TEMPORARY, History, Kind, Operation
from trainconform.faults.state import FolderState
from trainconform.faults.targets import Pattern, Target

_ERRORS = {
    **dict.fromkeys([Kind.WRITE, Kind.RESIZE], "ENOSPC"),
    **dict.fromkeys([Kind.CREATE, Kind.APPEND, Kind.UPDATE, Kind.MKDIR], "EACCES"),
    **dict.fromkeys([Kind.RENAME, Kind.EXCHANGE, Kind.LINK], "EACCES"),
    Kind.SYNC: "EIO",
}


@dataclass
class Trigger:
    """Recognizes an operation of the uninterrupted run when it comes up in another run."""

    pattern: Pattern
    like: tuple[Kind, str] | None
    """None stands for the start of the recording."""
    earlier: int = 0
    """How many matching operations are still to be skipped."""
    after: "Trigger | None" = None
    """Another operation to wait for, which a different thread may make earlier or later."""
    rank: int | None = None
    """Only this rank's operations count, since ranks overtake each other."""

    @classmethod
    def at(cls, history: History, index: int, pattern: Pattern) -> "Trigger":
        if not (operations := history.operations[: index + 1]):
            return cls(pattern, None)
        # Ranks race to make a folder, and to delete one.
        rank = None if operations[-1].kind in (Kind.MKDIR, Kind.REMOVE) else operations[-1].rank
        likes = [(each.kind, pattern(each.name)) for each in operations if rank in (None, each.rank)]
        return cls(pattern, likes[-1], likes.count(likes[-1]) - 1, rank=rank)

    def is_due(self, operation: Operation) -> bool:
        """Call it with each operation in turn. It is true once."""
        waiting = [each for each in (self, self.after) if each and each.earlier >= 0]
        for each in waiting:
            if each.rank in (None, operation.rank):
                each.earlier -= (operation.kind, each.pattern(operation.name)) == each.like
        return bool(waiting) and all(each.earlier < 0 for each in waiting)


AT_ONCE = Trigger(str, None)


@dataclass
class WriteFault:
    """The recorder shows it each operation while the run is paused."""

    trigger: Trigger
    hit: Operation | None = field(default=None, init=False)
    """The operation that it made fail."""
    missed: bool = field(default=False, init=False)
    """It made something else fail, so the run proves nothing."""
    active: bool = field(default=False, init=False)

    @property
    def struck(self) -> bool:
        return self.hit is not None and not self.missed

    def start(self, pid: int, root: Path, state: FolderState) -> None:
        if self.trigger.like is None:
            self.begin(pid, root, state)

    def see(self, operation: Operation, pid: int, root: Path, state: FolderState) -> None:
        if self.trigger.is_due(operation):
            self.begin(pid, root, state)
        elif self.active and self.is_over(operation):
            self.end()

    def begin(self, pid: int, root: Path, state: FolderState) -> None:
        self.active = True

    def is_over(self, operation: Operation) -> bool:
        return False

    def end(self) -> None:
        self.active = False

    def __str__(self) -> str:
        assert self.hit is not None
        return f"`{self.hit}` fails with {self.hit.error or 'EFBIG'}"


@dataclass
class InjectedError(WriteFault):
    """A system call returns an error and does nothing. It has struck only if that was the `target`."""

    trigger: Trigger = field(default_factory=lambda: AT_ONCE, init=False)
    target: Target
    call: str
    error: str
    also: list[Operation] = field(default_factory=list, init=False)
    """The operations that it made fail after `hit`."""

    def see(self, operation: Operation, pid: int, root: Path, state: FolderState) -> None:
        if not operation.call or operation.call.name != self.call:
            return
        if not operation.call.injected:
            pass
        elif self.hit is None and self.target.matches(operation):
            self.hit = operation
        # An `msync` may span several files.
        elif self.hit and (operation.call is self.hit.call or self.may_also_fail(operation)):
            self.also.append(operation)
        else:
            self.missed = True
        self.target.see(operation)

    def may_also_fail(self, operation: Operation) -> bool:
        return False


@dataclass
class FailedCall(InjectedError):
    """strace fails the call that has this number in a thread, or among a thread's calls on `path`.

    A pool of threads, or a library's calls on its own files, may give that number to another call.
    """

    ordinal: int
    path: str = ""

    def may_also_fail(self, operation: Operation) -> bool:
        """Several threads may try to make one folder."""
        return bool(self.path) and (operation.source or operation.name) == self.path


@dataclass
class FailedInEachThread(FailedCall):
    """strace fails the sync that has this number in any thread.

    This records a whole history, and reaches a pool of threads, but may fail several calls in one run.
    """

    @classmethod
    def at(
        cls, history: History, sync: Operation, syncs: Sequence[Operation], pattern: Pattern
    ) -> "FailedInEachThread":
        """`syncs` are those of the save that `sync` is in."""
        call = sync.call
        assert call is not None
        calls = [(each, each.call) for each in syncs if each.call and each.call.name == call.name]
        threads = Counter(rank for rank, _ in {(each.rank, its.thread) for each, its in calls})
        patterns = {pattern(each.name) for each, its in calls if its.ordinal == call.ordinal}
        # A pool may hand out the save's files in another order.
        chosen = [
            each
            for each, its in calls
            if its.ordinal == call.ordinal or (threads[each.rank] > 1 and pattern(each.name) in patterns)
        ]
        return cls(Target.of(chosen, history.operations, pattern), call.name, "EIO", call.ordinal)

    def may_also_fail(self, operation: Operation) -> bool:
        return True

    def __str__(self) -> str:
        return super().__str__() + (", and so do calls in other threads" if self.also else "")


class InterceptedSync(InjectedError):
    """The recorder looks at each sync before it runs, and fails only the target. It needs a new process."""

    @classmethod
    def at(cls, history: History, sync: Operation, pattern: Pattern) -> "InterceptedSync":
        assert sync.call is not None
        return cls(Target.of([sync], history.operations, pattern), sync.call.name, "EIO")


@dataclass
class FullDisk(WriteFault):
    """No file can grow past `size`, until the run leaves the file that failed.

    Further errors could make the run fail, and so hide that it ignored the first.
    """

    size: int
    lasting: bool = False
    """The disk stays full."""
    fatal: bool = False
    """The write kills the process. This works only for Python, without strace."""

    def begin(self, pid: int, root: Path, state: FolderState) -> None:
        with suppress(ProcessLookupError):
            self._pid, self._limits = pid, resource.prlimit(pid, resource.RLIMIT_FSIZE)
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (self.size, self._limits[1]))
            self.active = True

    def is_over(self, operation: Operation) -> bool:
        if operation.call is None:
            # Without strace no failure is seen, but the file that stopped at the limit is.
            if operation.kind == Kind.WRITE and any(
                e and e.size == self.size for e in operation.changes.values()
            ):
                self.hit = operation
        elif self.hit is None and (operation.error == "EFBIG" or self._is_cut_short(operation)):
            self.hit = operation
        if self.hit is None or self.lasting:
            return False
        return operation.call is None or (operation.kind, operation.node) != (self.hit.kind, self.hit.node)

    def _is_cut_short(self, operation: Operation) -> bool:
        """The write that reaches the limit returns a smaller count, and no error."""
        start, stop = operation.span or (0, 0)
        return operation.kind == Kind.WRITE and start < stop == self.size

    def end(self) -> None:
        super().end()
        with suppress(ProcessLookupError):
            resource.prlimit(self._pid, resource.RLIMIT_FSIZE, self._limits)

    def __str__(self) -> str:
        assert self.hit is not None
        return f"the disk is full at byte {self.size:,} of {self.hit.name}"


@dataclass
class ReadOnlyOnce(WriteFault):
    """The folders lose their write permission, until a call is refused."""

    files: frozenset[str] | None
    """The patterns of the files that lose it too, or None for all."""

    def begin(self, pid: int, root: Path, state: FolderState) -> None:
        self.active, self._modes = True, {}
        self._refused: Counter[tuple[Kind, str]] = Counter()
        for name in [".", *state]:
            with suppress(FileNotFoundError):
                status = (root / name).lstat()
                # A hard link shares its mode with a file that may be outside.
                is_ours = stat.S_ISREG(status.st_mode) and status.st_nlink == 1
                is_meant = self.files is None or self.trigger.pattern(name) in self.files
                if stat.S_ISDIR(status.st_mode) or (is_ours and is_meant):
                    self._modes[root / name] = mode = stat.S_IMODE(status.st_mode)
                    (root / name).chmod(mode & ~0o222)

    def is_over(self, operation: Operation) -> bool:
        if operation.error == "EACCES":
            self.hit = self.hit or operation
        return self.hit is not None

    def end(self) -> None:
        super().end()
        for path, mode in self._modes.items():
            with suppress(FileNotFoundError):
                if not path.is_symlink():
                    path.chmod(mode)


class ReadOnlyUntilRetry(ReadOnlyOnce):
    """Lasts until the same thing is refused a second time, which is a retry or the next save."""

    def is_over(self, operation: Operation) -> bool:
        if operation.error != "EACCES":
            return False
        self.hit = self.hit or operation
        like = operation.kind, self.trigger.pattern(operation.name)
        self._refused[like] += 1
        return self._refused[like] > 1

    def __str__(self) -> str:
        return "a read-only folder"


def can_fail(operation: Operation) -> bool:
    """Whether a full disk or a read-only folder can fail it. For syncs, see `can_fail_to_sync`."""
    is_write = operation.kind in _ERRORS and operation.kind != Kind.SYNC
    return is_write and operation.call is not None and not operation.error


def can_fail_to_sync(operation: Operation) -> bool:
    """Whether it is an `fsync`, `fdatasync`, `msync` or `syncfs`. Only `sync` has no error to return."""
    call = operation.call
    return operation.kind == Kind.SYNC and call is not None and call.name != "sync" and not operation.error


def ways_to_fail(history: History, index: int, pattern: Pattern, alone: bool) -> Iterator[WriteFault]:
    """Faults that can fail that call, best first. Try each until one hits it.

    Only strace can inject a real ENOSPC or EIO, and it counts calls per thread. So either it traces one
    thread or one path `alone`, which records no history, or no other thread may make that many such calls.
    """
    operation, traced = history.operations[index], history.operations[: index + 1]
    call, error = operation.call, _ERRORS[operation.kind]
    assert call is not None
    rivals = [key for key, count in history.calls.items() if key[1] == call.name and count >= call.ordinal]
    is_inside = not operation.name.startswith(TEMPORARY)
    if call.thread == history.main_thread if alone else len(rivals) == 1:
        traced = [each for each in traced if not alone or (each.call and each.call.thread == call.thread)]
        yield FailedCall(Target.of([operation], traced, pattern), call.name, error, call.ordinal)
    elif alone and is_inside and pattern(path := operation.source or operation.name) == path:
        # A thread pool assigns work unpredictably, so count the calls on the path, not in the thread.
        traced = [each for each in traced if path == (each.source or each.name)]
        ordinal = sum(each.call.name == call.name for each in traced if each.call)
        yield FailedCall(Target.of([operation], traced, pattern), call.name, error, ordinal, path)
    if error == "ENOSPC":
        earlier = [at for at in range(index) if history.operations[at].node == operation.node]
        size = operation.span[0] if operation.span else 0
        yield FullDisk(Trigger.at(history, earlier[-1] if earlier else index - 1, pattern), size)
    elif error == "EACCES" and is_inside:
        yield ReadOnlyOnce(Trigger.at(history, index - 1, pattern), frozenset([pattern(operation.name)]))
