"""Reads a large file through a memory map, and keeps only a few of its pages in memory."""

import io
import mmap
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from weakref import WeakSet

import numpy as np
import xxhash

from trainconform.faults.content import Content

Buffer = bytes | memoryview

MIN_MAPPED_BYTES = 1 << 20
MIN_VIEW_BYTES = 4096
PART_BYTES = 1 << 20
PART_ELEMENTS = 1 << 16
_MAPS: WeakSet[mmap.mmap] = WeakSet()


def buffer_of(content: Content) -> Buffer:
    """A large file is put together in a temporary file, which lasts as long as any view of it."""
    if content.size >= MIN_MAPPED_BYTES:
        with suppress(OSError), tempfile.TemporaryFile() as file:
            file.writelines(content.chunks())
            file.flush()
            _MAPS.add(mapped := mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            return memoryview(mapped)
    return content.read()


def drop_pages() -> None:
    """They stay in the page cache, and come back when they are read."""
    for mapped in _MAPS:
        mapped.madvise(mmap.MADV_DONTNEED)


def parts_of(data: Buffer, start: int = 0, overlap: int = 0) -> Iterator[tuple[int, bytes]]:
    """Consecutive parts with their offsets. Each reaches `overlap` bytes into the next."""
    step = max(PART_BYTES, overlap)
    for at in range(start, len(data), step):
        yield at, bytes(data[at : at + step + overlap])
        drop_pages()


def elements_of(array: Any) -> Iterator[Any]:
    """The array in C order, as short flat arrays."""
    is_contiguous = array.flags.c_contiguous
    flat = array.reshape(-1) if is_contiguous else array.flat
    for at in range(0, array.size, PART_ELEMENTS):
        yield flat[at : at + PART_ELEMENTS]
        # Otherwise the next part may lie in the same pages.
        if is_contiguous:
            drop_pages()
    drop_pages()


def digest_of(value: Any) -> bytes:
    """Of a buffer, or of an array's bytes in C order."""
    hasher = xxhash.xxh3_128()
    if isinstance(value, np.ndarray):
        for elements in elements_of(value):
            hasher.update(elements.tobytes())
    else:
        for _, part in parts_of(value):
            hasher.update(part)
    return hasher.digest()


def starts_with(data: Buffer, prefixes: bytes | tuple[bytes, ...], at: int = 0) -> bool:
    prefixes = (prefixes,) if isinstance(prefixes, bytes) else prefixes
    return any(data[at : at + len(prefix)] == prefix for prefix in prefixes)


def find(data: Buffer, wanted: bytes, start: int = 0) -> int:
    """Like `bytes.find`."""
    if isinstance(data, bytes):
        return data.find(wanted, start)
    parts = parts_of(data, start, overlap=len(wanted) - 1)
    return next((at + found for at, part in parts if (found := part.find(wanted)) >= 0), -1)


def offset_in(data: Buffer, flat: Any) -> int:
    """Where the bytes of a contiguous array lie in `data`, or -1."""
    offset: int = flat.ctypes.data - np.frombuffer(data, np.uint8).ctypes.data
    return offset if 0 <= offset < len(data) else find(data, flat.tobytes())


class _RawView(io.RawIOBase):
    def __init__(self, data: memoryview) -> None:
        self._data, self._at = data, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, len(self._data))[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        part = self._data[self._at : self._at + min(len(buffer), PART_BYTES)]
        buffer[: len(part)] = part
        self._at += len(part)
        drop_pages()
        return len(part)


class _ViewReader(io.BufferedReader):
    def __init__(self, data: memoryview) -> None:
        super().__init__(_RawView(data))
        self.data = data

    def read(self, size: int | None = -1) -> bytes:
        # A damaged file may ask for any size, and `BufferedReader` would allocate it.
        return super().read(size and min(size, len(self.data)))


BufferFile = io.BytesIO | _ViewReader


def open_buffer(data: Buffer, at: int = 0) -> BufferFile:
    file = io.BytesIO(data) if isinstance(data, bytes) else _ViewReader(data)
    file.seek(at)
    return file


def take(file: BufferFile, size: int) -> Buffer:
    """Like `file.read`, but a long part of a mapped file is not copied."""
    if not isinstance(file, _ViewReader) or size < MIN_VIEW_BYTES:
        return file.read(size)
    part = file.data[file.tell() : file.tell() + size]
    file.seek(len(part), io.SEEK_CUR)
    return part
