"""Move bytes between arrays and files in small blocks, hashing each block while it is in the CPU's cache."""

import io
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
import xxhash

from trainref.device import to_host
from trainref.device.base import HostArray
from trainref.serialization.errors import DamagedFileError
from trainref.storage.atomic import start_writeback

_BLOCK_BYTES = 512 * 1024
_BUFFER_BYTES = 64 * 1024
WRITEBACK_BYTES = 16 * 1024 * 1024
CHANGED_WHILE_SAVED = "an array was changed while it was being saved"


class HashingWriter:
    """Writes to `file`, and keeps the XXH3-128 checksum and the count of what it wrote."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._hash = xxhash.xxh3_128()
        self._pending = bytearray()  # small pieces share one system call
        self._next_writeback = WRITEBACK_BYTES
        self.byte_count = 0

    def write(self, data: bytes | bytearray | memoryview) -> None:
        self.byte_count += len(data)
        if len(data) < _BUFFER_BYTES:
            self._pending += data
            if len(self._pending) >= _BLOCK_BYTES:
                self._flush()
        else:
            self._flush()
            self._emit(data)

    def write_array(self, array: Any) -> None:
        """Write a host or device array's elements in C order, copying at most one block at a time."""
        if array.nbytes < _BUFFER_BYTES:
            self.write(to_host(array).tobytes())
            return
        for block in blocks_of(array):
            self.write(np.ascontiguousarray(to_host(block)).reshape(-1).view(np.uint8).data)

    def finish(self) -> bytes:
        """Write what is pending, and return the checksum."""
        self._flush()
        return self._hash.digest()

    def _flush(self) -> None:
        if self._pending:
            self._emit(self._pending)
            self._pending = bytearray()

    def _emit(self, data: bytes | bytearray | memoryview) -> None:
        self._hash.update(data)
        self._file.write(data)
        if self.byte_count >= self._next_writeback:
            start_writeback(self._file)  # so that the disk works while we hash and copy
            self._next_writeback = self.byte_count + WRITEBACK_BYTES


def blocks_of(array: Any) -> Iterator[Any]:
    """Views of `array`, none larger than a block, that cover it in C order."""
    if array.nbytes <= _BLOCK_BYTES:
        yield array
    elif rows_per_block := _BLOCK_BYTES // (array.nbytes // len(array)):
        for start in range(0, len(array), rows_per_block):
            yield array[start : start + rows_per_block]
    else:
        for row in array:
            yield from blocks_of(row)


class HashingReader:
    """Reads the next `byte_count` bytes of `file`, and never allocates for a length that they cannot hold."""

    def __init__(self, file: io.RawIOBase, byte_count: int) -> None:
        self._section = _HashedSection(file, byte_count)
        self._buffered = io.BufferedReader(self._section, _BUFFER_BYTES)
        self.read_up_to = self._buffered.read

    def read(self, count: int) -> bytes:
        self._check_claim(count)
        data = self._buffered.read(count)
        if len(data) != count:
            raise _cut_short(count)
        return data

    def read_line(self, limit: int) -> bytes:
        line = self._buffered.readline(limit)
        if not line.endswith(b"\n"):
            raise DamagedFileError("it is cut short or damaged: a name has no end")
        return line[:-1]

    def read_buffer(self, count: int) -> HostArray:
        """The next bytes in new memory that is writable and aligned for every dtype."""
        self._check_claim(count)
        buffer = np.empty(count, np.uint8)
        if self._buffered.readinto(buffer.data) != count:
            raise _cut_short(count)
        return buffer

    def verify(self, expected: str) -> None:
        """Once all is read, compare its XXH3-128 checksum with `expected`, in hexadecimal."""
        found = self._section.hash.hexdigest()
        if found != expected:
            raise DamagedFileError(f"it is damaged: its checksum is {found}, expected {expected[:32]}")

    def _check_claim(self, count: int) -> None:
        # What was read ahead into the buffer is not in `unread`; a short read catches the remainder.
        if count > self._section.unread + _BUFFER_BYTES:
            raise _cut_short(count)


class _HashedSection(io.RawIOBase):
    def __init__(self, file: io.RawIOBase, byte_count: int) -> None:
        self._file = file
        self.unread = byte_count
        self.hash = xxhash.xxh3_128()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = memoryview(buffer)[: min(self.unread, _BLOCK_BYTES)]
        count = self._file.readinto(block) or 0
        self.hash.update(block[:count])
        self.unread -= count
        return count


def _cut_short(count: int) -> DamagedFileError:
    return DamagedFileError(f"it is cut short or damaged: a value of {count} bytes runs past its end")
