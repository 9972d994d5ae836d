"""Finds the Python stack behind a file operation, by signalling the thread while the recorder holds it."""

import os
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trainconform.audit.agent import stacks as agent
from trainconform.audit.record.threads import signal_thread, status_of
from trainconform.faults.history import History, Operation
from trainconform.faults.targets import Pattern

READ = "read"

_HEADING = "Stack (most recent call first):"
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')

Occurrence = tuple[str, str, int]
"""Identifies an operation across runs: its kind or `READ`, its name's pattern, and its number among those."""


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str


def occurrences_in(history: History, pattern: Pattern) -> list[Occurrence]:
    """One for each operation."""
    counts: Counter[tuple[str, str]] = Counter()
    return [_next(counts, each.kind, pattern(each.name)) for each in history.operations]


def _next(counts: Counter[tuple[str, str]], kind: str, pattern: str) -> Occurrence:
    counts[kind, pattern] += 1
    return kind, pattern, counts[kind, pattern] - 1


class StackProbe:
    """Watches one run. Afterwards `stacks` has the innermost frame first, for each stack that it got."""

    def __init__(self, wanted: Collection[Occurrence], pattern: Pattern) -> None:
        self.stacks: dict[Occurrence, list[Frame]] = {}
        self._wanted, self._pattern = set(wanted), pattern
        self._counts: Counter[tuple[str, str]] = Counter()
        self._requests: list[tuple[Occurrence, int, int]] = []
        """Each has the inode of the file that takes the stack, and its size before."""
        self._descriptors: dict[int, int] = {}

    def see(self, operation: Operation) -> None:
        self._see(operation.kind, operation.name, operation.call.thread if operation.call else 0)

    def see_read(self, name: str, thread: int) -> None:
        self._see(READ, name, thread)

    def finish(self) -> None:
        ends = {inode: os.fstat(descriptor).st_size for inode, descriptor in self._descriptors.items()}
        for occurrence, inode, start in reversed(self._requests):
            if frames := parse(os.pread(self._descriptors[inode], ends[inode] - start, start)):
                self.stacks[occurrence] = frames
            ends[inode] = start
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def _see(self, kind: str, name: str, thread: int) -> None:
        occurrence = _next(self._counts, kind, self._pattern(name))
        if thread and occurrence in self._wanted:
            with suppress(OSError):
                self._request(occurrence, thread)

    def _request(self, occurrence: Occurrence, thread: int) -> None:
        """The signal would kill a process that has no handler for it, such as `cp`."""
        if int(status_of(thread)["SigCgt"], 16) >> (agent.SIGNAL - 1) & 1 and (file := _stack_file(thread)):
            known = file.stat()
            if known.st_ino not in self._descriptors:
                self._descriptors[known.st_ino] = os.open(file, os.O_RDONLY)
            self._requests.append((occurrence, known.st_ino, known.st_size))
            signal_thread(thread, agent.SIGNAL)


def _stack_file(thread: int) -> Path | None:
    for path in Path(f"/proc/{thread}/fd").iterdir():
        with suppress(FileNotFoundError):
            if str(path.readlink()).startswith(f"/memfd:{agent.FILE}"):
                return path
    return None


def parse(dump: bytes) -> list[Frame]:
    """Empty unless it is one whole stack: two threads may have written at once."""
    heading, *lines = dump.decode("ascii", errors="replace").removesuffix("  ...\n").splitlines() or [""]
    matches = list(filter(None, map(_FRAME.fullmatch, lines)))
    if heading != _HEADING or len(matches) < len(lines) or dump.count(b'  File "') != len(lines):
        return []
    return [Frame(_unescaped(each[1]), int(each[2]), _unescaped(each[3])) for each in matches]


def _unescaped(text: str) -> str:
    escape = r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))"
    return re.sub(escape, lambda match: chr(int(match[match.lastindex or 0], 16)), text)
