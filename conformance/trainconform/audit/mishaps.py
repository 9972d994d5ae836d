"""Faults that are brought on a command from outside, while it is held at a file operation."""

import resource
import stat
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from trainconform.audit.names import Names
from trainconform.audit.runs import Kind, Operation
from trainconform.audit.states import State


@dataclass
class Cue:
    """Finds an operation of the plain run again in another run."""

    names: Names
    like: tuple[Kind, str]
    earlier: int
    """How many like it are still to pass."""

    @classmethod
    def at(cls, index: int, operations: list[Operation], names: Names) -> "Cue":
        likes = [(each.kind, names.pattern(each.name)) for each in operations[: index + 1]]
        return cls(names, likes[-1], likes.count(likes[-1]) - 1)

    def is_due(self, operation: Operation) -> bool:
        if (operation.kind, self.names.pattern(operation.name)) != self.like:
            return False
        self.earlier -= 1
        return self.earlier == -1


@dataclass
class Mishap:
    cue: Cue
    active: bool = field(default=False, init=False)
    struck: bool = field(default=False, init=False)

    def see(self, operation: Operation, pid: int, root: Path) -> None:
        if self.cue.is_due(operation):
            self.active = True
            self.begin(operation, pid, root)
        elif self.active and self.is_over(operation):
            self.end()

    def end(self) -> None:
        self.active = False

    def begin(self, operation: Operation, pid: int, root: Path) -> None:
        raise NotImplementedError

    def is_over(self, operation: Operation) -> bool:
        raise NotImplementedError

    def closed(self, name: str) -> None:
        """The command has closed that file."""


@dataclass
class FullDisk(Mishap):
    """One file cannot grow past `size`. The disk then has room again, so that later failures hide nothing."""

    size: int
    fatal: bool = False
    """The write kills the command. Only a Python command without strace is killed so."""

    def begin(self, operation: Operation, pid: int, root: Path) -> None:
        self._pid, self._file = pid, operation.name
        self._limits = resource.prlimit(pid, resource.RLIMIT_FSIZE)
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (self.size, self._limits[1]))

    def is_over(self, operation: Operation) -> bool:
        if operation.call is None:
            # Without strace no failure is seen, but the file that stopped at the limit is.
            was_struck, entry = self.struck, (operation.state or {}).get(operation.name)
            self.struck |= bool(entry and entry.kind == "file" and entry.size == self.size)
            return was_struck or self.struck
        is_its_write = operation.kind == Kind.WRITE and operation.name == self._file
        self.struck |= is_its_write and operation.error == "EFBIG"
        return self.struck and not is_its_write

    def closed(self, name: str) -> None:
        if self.active and self.struck and name == self._file:
            self.end()

    def end(self) -> None:
        super().end()
        with suppress(ProcessLookupError):
            resource.prlimit(self._pid, resource.RLIMIT_FSIZE, self._limits)


@dataclass
class ReadOnlyFolder(Mishap):
    """Lasts until the same thing is refused a second time, which is a retry or the next save."""

    families: frozenset[str]
    """Of the files that are locked along with the folders. Logs stay writable."""

    def begin(self, operation: Operation, pid: int, root: Path) -> None:
        self._refused: Counter[tuple[Kind, str]] = Counter()
        state: State = operation.state or {}
        self._modes = {}
        for name, entry in state.items():
            path = root / name
            is_ours = entry.kind == "file" and self.cue.names.family(name) in self.families
            # A hard link shares its mode with a file that may be outside.
            with suppress(FileNotFoundError):
                if entry.kind == "folder" or (is_ours and path.lstat().st_nlink == 1):
                    self._modes[path] = entry.mode
                    path.chmod(entry.mode & ~(stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH))

    def is_over(self, operation: Operation) -> bool:
        if operation.error != "EACCES":
            return False
        self.struck = True
        like = operation.kind, self.cue.names.family(operation.name)
        self._refused[like] += 1
        return self._refused[like] > 1

    def end(self) -> None:
        super().end()
        for path, mode in self._modes.items():
            with suppress(FileNotFoundError):
                if not path.is_symlink():
                    path.chmod(mode)
