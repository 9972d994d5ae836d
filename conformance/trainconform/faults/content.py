"""A file's bytes as a list of writes, so that each new state of the file costs one write, not a copy."""

import io
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import xxhash

from trainconform.faults.blocks import BLOCK_BYTES, BlockFolder, Stored, read_range

_MAX_IN_MEMORY = 1024
_ZEROS = bytes(BLOCK_BYTES)
_Piece = tuple[int, bytes | Stored]
"""An offset, and the bytes there."""


@dataclass(frozen=True)
class _Write:
    offset: int
    data: bytes | Stored
    size: int
    """The file's size after the write."""


class Content:
    """Immutable, and equal to any other with the same bytes."""

    def __init__(self) -> None:
        self.size = 0
        # The states of one file share this list. Each uses its first `_count` writes.
        self._writes: list[_Write] = []
        self._count = 0

    def written(self, offset: int, data: bytes | Stored) -> "Content":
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

    def patched(self, other: "Content", spans: list[tuple[int, int]]) -> "Content":
        """This content, with those ranges as they are in the other, holes included."""
        content, writes = self, [_Write(offset, data, 0) for offset, data in other._pieces()]
        for start, stop in spans:
            for at in range(start, stop, len(_ZEROS)):
                content = content.written(at, _ZEROS[: stop - at])
            content = content._with(writes, start, stop)
        return content

    def _with(self, writes: list[_Write], start: int, stop: int) -> "Content":
        content = self
        for write in writes:
            begin, end = max(start, write.offset), min(stop, write.offset + len(write.data))
            if begin < end:
                content = content.written(begin, write.data[begin - write.offset : end - write.offset])
        return content

    def _pieces(self) -> list[_Piece]:
        """What is left of each write, in order. Holes are left out."""
        pieces: list[_Piece] = []
        size = 0
        for write in self._writes[: self._count]:
            if write.size < size:
                _overwrite(pieces, write.size, size, [])
            if len(write.data):
                _overwrite(pieces, write.offset, write.offset + len(write.data), [(write.offset, write.data)])
            size = write.size
        return pieces

    def chunks(self, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        """The range [start, stop), a little at a time."""
        stop = self.size if stop is None else min(stop, self.size)
        for offset, data in [*self._pieces(), (stop, b"")]:
            while start < (end := min(offset, stop, start + BLOCK_BYTES)):
                yield bytes(end - start)
                start = end
            if start < (end := min(offset + len(data), stop)):
                yield bytes(data[start - offset : end - offset])
                start = end

    def read(self, limit: int | None = None) -> bytes:
        # Unlike `join`, this does not hold the bytes twice.
        buffer = io.BytesIO()
        buffer.writelines(self.chunks(0, limit))
        return buffer.getvalue()

    def starts_with(self, other: "Content") -> bool:
        if other.size > self.size:
            return False
        return all(ours == theirs for ours, theirs in _side_by_side(self.chunks(), other.chunks()))

    @cached_property
    def digest(self) -> str:
        hasher = xxhash.xxh3_128()
        for chunk in self.chunks():
            hasher.update(chunk)
        return hasher.hexdigest()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Content) or self.size != other.size:
            return False
        return self is other or self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)


def _overwrite(pieces: list[_Piece], start: int, stop: int, new: list[_Piece]) -> None:
    first = bisect_right(pieces, start, key=lambda piece: piece[0] + len(piece[1]))
    last = bisect_right(pieces, stop - 1, key=lambda piece: piece[0])
    if first < last:
        if (offset := pieces[first][0]) < start:
            new = [(offset, pieces[first][1][0 : start - offset]), *new]
        offset, data = pieces[last - 1]
        if offset + len(data) > stop:
            new = [*new, (stop, data[stop - offset : len(data)])]
    pieces[first:last] = new


class ContentStore:
    """Keeps written data in a folder, which several processes may share, or else in memory."""

    def __init__(self, folder: Path | None = None) -> None:
        self._blocks = BlockFolder(folder) if folder else None

    def read_file(self, path: Path | str) -> Content:
        return self.read_into(Content(), path, 0, Path(path).stat().st_size)

    def read_into(self, content: Content, path: Path | str, start: int, stop: int) -> Content:
        """The content, with the range [start, stop) read from the file."""
        while start < stop and (data := read_range(path, start, min(stop - start, BLOCK_BYTES))):
            kept = self._blocks.keep(data) if self._blocks and len(data) > _MAX_IN_MEMORY else data
            content = content.written(start, kept)
            start += len(data)
        return content


def changed_span(before: Content, after: Content | Path) -> tuple[int, int, int] | None:
    """The offsets of the first changed byte, the median one and one past the last. None if there is none."""
    chunks, at = _reader(after), 0
    changes: list[tuple[int, int, int]] = []  # each changed chunk's offset, size and count of changes
    first = end = 0
    for old, new in _side_by_side(before.chunks(), chunks(0, None)):
        if old != new:
            unequal = _unequal(old, new)
            first = first if changes else at + int(unequal.argmax())
            end = at + len(new) - int(unequal[::-1].argmax())
            changes.append((at, len(new), int(np.count_nonzero(unequal))))
        at += len(new)
    half = sum(count for *_, count in changes) // 2
    for at, size, count in changes:
        if half < count:
            unequal = _unequal(b"".join(before.chunks(at, at + size)), b"".join(chunks(at, at + size)))
            # A mapped file may have changed again since.
            return first, at + min(int(np.searchsorted(unequal.cumsum(), half, "right")), size - 1), end
        half -= count
    return None


def _reader(source: Content | Path) -> Callable[[int, int | None], Iterator[bytes]]:
    if isinstance(source, Content):
        return source.chunks

    def chunks(start: int, stop: int | None) -> Iterator[bytes]:
        with source.open("rb") as file:
            file.seek(start)
            while data := file.read(BLOCK_BYTES if stop is None else stop - file.tell()):
                yield data

    return chunks


def _side_by_side(before: Iterator[bytes], after: Iterator[bytes]) -> Iterator[tuple[bytes, bytes]]:
    """Each chunk of `after`, with the same range of `before`, as far as that goes."""
    held = bytearray()
    for new in after:
        while len(held) < len(new) and (more := next(before, b"")):
            held += more
        yield bytes(held[: len(new)]), new
        del held[: len(new)]


def _unequal(old: bytes, new: bytes) -> "np.ndarray[tuple[int], np.dtype[np.bool_]]":
    unequal = np.ones(len(new), bool)
    shared = min(len(old), len(new))
    unequal[:shared] = np.frombuffer(old, np.uint8, shared) != np.frombuffer(new, np.uint8, shared)
    return unequal
