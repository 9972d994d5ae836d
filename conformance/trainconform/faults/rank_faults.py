"""Faults that hit one rank of several. The recorder shows them each call while its rank is paused."""

import os
import resource
import signal
from contextlib import suppress
from dataclasses import dataclass, field

from trainconform.faults.history import TEMPORARY, Kind, Operation

_MOST_HOLDS = 6


@dataclass
class RankFault:
    rank: int
    struck: str = field(default="", init=False)
    """Where it hit, once it has."""

    def before(self, coming: Operation, pids: list[int], thread: int) -> bool:
        """Sees an operation before the kernel does. True holds its rank back until the others are idle."""
        return False

    def after(self, operation: Operation, pids: list[int]) -> None: ...


@dataclass
class SlowRank(RankFault):
    """The rank waits before its first operation, and before each file, as there may be a barrier between."""

    _holds: int = field(default=0, init=False)

    def before(self, coming: Operation, pids: list[int], thread: int) -> bool:
        is_due = not self._holds or (coming.kind == Kind.CREATE and self._holds < _MOST_HOLDS)
        if is_held := coming.rank == self.rank and is_due and not coming.name.startswith(TEMPORARY):
            self._holds, self.struck = self._holds + 1, f"rank {self.rank} is slow"
        return is_held


@dataclass
class KilledRank(RankFault):
    """SIGKILL, for this rank alone."""

    survives: int
    """How many of its `counted` operations it finishes. With 0, it dies as any rank begins the save."""

    @staticmethod
    def counted(operation: Operation) -> bool:
        """Ranks may race to make a folder."""
        return operation.kind != Kind.MKDIR

    def before(self, coming: Operation, pids: list[int], thread: int) -> bool:
        if not self.survives:
            self._kill(pids, "before its first file operation")
        return False

    def after(self, operation: Operation, pids: list[int]) -> None:
        if operation.rank == self.rank and self.counted(operation):
            self.survives -= 1
            if not self.survives:
                self._kill(pids, f"after `{operation}`")

    def _kill(self, pids: list[int], where: str) -> None:
        if not self.struck:
            self.struck = f"rank {self.rank} alone is killed {where}"
            os.kill(pids[self.rank], signal.SIGKILL)


@dataclass
class FullDiskOnRank(RankFault):
    """One of the rank's files cannot grow past `size`. The limit holds only during writes to that file."""

    file: int
    """Its place among the files that the rank writes, from 0."""
    size: int
    _files: list[int | str] = field(default_factory=list, init=False)
    _limited: tuple[int, tuple[int, int]] | None = field(default=None, init=False)

    def before(self, coming: Operation, pids: list[int], thread: int) -> bool:
        if coming.rank == self.rank and coming.kind == Kind.WRITE:
            if coming.file not in self._files:
                self._files.append(coming.file)
            if self._files.index(coming.file) == self.file and self._limited is None:
                self._limited = thread, (limits := resource.prlimit(thread, resource.RLIMIT_FSIZE))
                resource.prlimit(thread, resource.RLIMIT_FSIZE, (self.size, limits[1]))
        return False

    def after(self, operation: Operation, pids: list[int]) -> None:
        if self._limited is None or operation.rank != self.rank or operation.file != self._files[self.file]:
            return
        (thread, limits), self._limited = self._limited, None
        with suppress(ProcessLookupError):
            resource.prlimit(thread, resource.RLIMIT_FSIZE, limits)
        if operation.error or (operation.span and operation.span[1] == self.size):
            self.struck = f"rank {self.rank}'s disk is full at byte {self.size:,} of {operation.name}"
