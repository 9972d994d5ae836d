"""Keeps blocks of bytes on disk, each once, in a file that is named by its digest."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakValueDictionary

import xxhash

BLOCK_BYTES = 1 << 20


def read_range(path: Path | str, start: int, length: int) -> bytes:
    """It runs at each of a job's writes, where `Path.open` would take several times as long."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.pread(descriptor, length, start)
    finally:
        os.close(descriptor)


class StoreError(Exception):
    """The store cannot be written. Not an `OSError`, which recorders take to mean that a file was deleted."""

    def __init__(self, errno: int, strerror: str) -> None:
        super().__init__(strerror)
        self.errno = errno


@dataclass(frozen=True, eq=False)
class Block:
    """A process has one of these for each file that it can still read, even if they came in a pickle."""

    path: str
    size: int

    def __reduce__(self) -> tuple[Callable[[str, int], "Block"], tuple[str, int]]:
        return _block, (self.path, self.size)


_IN_USE: WeakValueDictionary[str, Block] = WeakValueDictionary()


def _block(path: str, size: int) -> Block:
    return _IN_USE.setdefault(path, Block(path, size))


@dataclass(frozen=True, slots=True)
class Stored:
    """A range of a block."""

    block: Block
    start: int
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, part: slice) -> "Stored":
        return Stored(self.block, self.start + part.start, part.stop - part.start)

    def __bytes__(self) -> bytes:
        return read_range(self.block.path, self.start, self.length)


class BlockFolder:
    """Several processes may add to the same folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(exist_ok=True)

    def keep(self, data: bytes) -> Stored:
        path = f"{self._folder}/{xxhash.xxh3_128_hexdigest(data)}"
        if not os.access(path, os.F_OK):
            try:
                (draft := self._folder / f"draft-{os.getpid()}").write_bytes(data)
                draft.replace(path)
            except OSError as error:
                raise StoreError(*error.args) from None
        return Stored(_block(path, len(data)), 0, len(data))

    def in_use(self) -> list[Block]:
        """The blocks that this process refers to."""
        prefix = f"{self._folder}/"
        return [block for block in _IN_USE.values() if block.path.startswith(prefix)]

    def sweep(self) -> None:
        """Delete the blocks that this process does not refer to. No other may be using the folder."""
        for name in os.listdir(self._folder):  # noqa: PTH208
            if f"{self._folder}/{name}" not in _IN_USE:
                (self._folder / name).unlink()
