"""A file's bytes as a list of writes, so that each new state of the file costs one write, not a copy."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import xxhash

_BLOCK_BYTES = 16 << 20
_MAX_IN_MEMORY = 1024


@dataclass(frozen=True)
class _Stored:
    """Bytes in a store's file."""

    path: Path
    start: int
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, part: slice) -> "_Stored":
        return _Stored(self.path, self.start + part.start, part.stop - part.start)

    def __bytes__(self) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.start)
            return file.read(self.length)


@dataclass(frozen=True)
class _Write:
    offset: int
    data: bytes | _Stored
    size: int
    """The file's size after the write."""


class Content:
    """Immutable, and equal to any other with the same bytes."""

    def __init__(self) -> None:
        self.size = 0
        # The states of one file share this list. Each uses its first `_count` writes.
        self._writes: list[_Write] = []
        self._count = 0

    def written(self, offset: int, data: bytes | _Stored) -> "Content":
        return self._then(_Write(offset, data, max(self.size, offset + len(data))))

    def resized(self, size: int) -> "Content":
        return self._then(_Write(0, b"", size)) if size else Content()

    def _then(self, write: _Write) -> "Content":
        following = Content()
        is_latest = self._count == len(self._writes)
        following._writes = self._writes if is_latest else self._writes[: self._count]
        following._writes.append(write)
        following._count, following.size = self._count + 1, write.size
        return following

    def torn(self, later: "Content", start: int, stop: int) -> "Content":
        """This content, with the range [start, stop) taken from a later state of the same file."""
        return self._with(later._writes[self._count : later._count], start, stop)

    def followed_by(self, other: "Content", start: int, stop: int) -> "Content":
        """This content, with the range [start, stop) taken from an unrelated content."""
        return self._with(other._writes[: other._count], start, stop)

    def _with(self, writes: list[_Write], start: int, stop: int) -> "Content":
        content = self
        for write in writes:
            begin, end = max(start, write.offset), min(stop, write.offset + len(write.data))
            if begin < end:
                content = content.written(begin, write.data[begin - write.offset : end - write.offset])
        return content

    def read(self, limit: int | None = None) -> bytes:
        limit = self.size if limit is None else min(limit, self.size)
        data, size = bytearray(limit), 0
        for write in self._writes[: self._count]:
            if write.size < (end := min(size, limit)):
                data[write.size : end] = bytes(end - write.size)
            if (length := min(len(write.data), limit - write.offset)) > 0:
                data[write.offset : write.offset + length] = bytes(write.data[0:length])
            size = write.size
        return bytes(data)

    @cached_property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.read())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Content) or self.size != other.size:
            return False
        return self is other or self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)


class ContentStore:
    """Stores written data, deduplicated in one file since checkpoints are large, or else in memory."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._kept: dict[bytes, _Stored] = {}

    def read_file(self, path: Path | str) -> Content:
        return self.read_into(Content(), path, 0, Path(path).stat().st_size)

    def read_into(self, content: Content, path: Path | str, start: int, stop: int) -> Content:
        """The content, with the range [start, stop) read from the file."""
        with Path(path).open("rb") as file:
            file.seek(start)
            while data := file.read(min(stop - start, _BLOCK_BYTES)):
                content = content.written(start, self._keep(data))
                start += len(data)
        return content

    def _keep(self, data: bytes) -> bytes | _Stored:
        if self._path is None or len(data) <= _MAX_IN_MEMORY:
            return data
        digest = xxhash.xxh3_128_digest(data)
        if digest not in self._kept:
            try:
                with self._path.open("ab") as file:
                    stored = _Stored(self._path, file.tell(), len(data))
                    file.write(data)
            except OSError as error:
                raise StoreError(error) from None
            self._kept[digest] = stored
        return self._kept[digest]


class StoreError(Exception):
    """The store cannot be written. Not an `OSError`, which recorders take to mean that a file was deleted."""


def changed_span(before: bytes, after: bytes) -> tuple[int, int, int] | None:
    """The offsets of the first changed byte, the median one and one past the last. None if there is none."""
    shared = min(len(before), len(after))
    unequal = np.frombuffer(before, np.uint8, shared) != np.frombuffer(after, np.uint8, shared)
    inside, added = int(np.count_nonzero(unequal)), len(after) - shared
    if not inside:
        return (shared, shared + added // 2, len(after)) if added else None
    counts = np.cumsum(np.add.reduceat(unequal, np.arange(0, shared, 4096), dtype=np.int64))
    half = (inside + added) // 2
    if half >= inside:
        median = shared + half - inside
    else:
        page = int(np.searchsorted(counts, half, "right"))
        earlier = int(counts[page - 1]) if page else 0
        median = page * 4096 + int(np.flatnonzero(unequal[page * 4096 : (page + 1) * 4096])[half - earlier])
    return int(unequal.argmax()), median, len(after) if added else shared - int(unequal[::-1].argmax())
