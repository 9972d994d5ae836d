"""Watches the files that are mapped for writing. A store makes no system call, so the file is reread."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from trainconform.faults.history import Kind, Operation
from trainconform.faults.recorders.mirror import FolderMirror

_SHARED_WRITABLE = re.compile(r"^(\w+)-(\w+) .w.s (\w+) \S+ (\d+) +(.*)", re.MULTILINE)


class MemoryMap(NamedTuple):
    start: int
    stop: int
    offset: int
    inode: int
    path: str


class MappedFiles:
    def __init__(self, mirror: FolderMirror) -> None:
        self._mirror = mirror
        self._descriptors: dict[int, int] = {}
        """By node. We open our own, since the process may close its descriptors."""

    def close(self) -> None:
        for descriptor in self._descriptors.values():
            os.close(descriptor)

    def watch(self, node: int, path: str) -> None:
        if node not in self._descriptors:
            self._descriptors[node] = os.open(path, os.O_RDONLY)

    def node_of(self, inode: int) -> int | None:
        return next(
            (node for node, file in self._descriptors.items() if os.fstat(file).st_ino == inode), None
        )

    def stores(self, is_being_written: Callable[[int], bool]) -> Iterator[Operation]:
        """The stores since the last check, except in files that a system call is writing or resizing."""
        mirror = self._mirror
        for node, descriptor in list(self._descriptors.items()):
            if node not in mirror.entries:
                os.close(self._descriptors.pop(node))
            elif os.fstat(descriptor).st_size == mirror.entries[node].size and not is_being_written(node):
                changes, span = mirror.reread(node, f"/proc/self/fd/{descriptor}")
                if span:
                    yield Operation(Kind.WRITE, mirror.name_of(node), node=node, span=span, changes=changes)


def writable_mappings(pid: int) -> list[MemoryMap]:
    text = os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes())
    return [
        MemoryMap(int(start, 16), int(stop, 16), int(at, 16), int(inode), path)
        for start, stop, at, inode, path in _SHARED_WRITABLE.findall(text)
    ]


def spans_in(pid: int, address: int, length: int) -> Iterator[tuple[int, tuple[int, int]]]:
    """The inodes and the bytes of their files that lie behind those pages."""
    end = address + length + -length % os.sysconf("SC_PAGESIZE")
    for each in writable_mappings(pid):
        start, stop = max(address, each.start), min(end, each.stop)
        if start < stop:
            yield each.inode, (each.offset + start - each.start, each.offset + stop - each.start)
