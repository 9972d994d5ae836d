"""Files in memory. They have no name, so the kernel frees one with its last user, however that user ends."""

import ctypes
import functools
import mmap
import os
import tempfile
from collections.abc import Sequence
from io import FileIO
from typing import Any

import numpy as np

_MAX_PIECES = 1024  # IOV_MAX
_MAP_FIXED, _CLOSE_ON_EXEC = 0x10, 0x1
_PRESENT, _OF_A_FILE = 1 << 63, 1 << 61  # bits of a page in /proc/self/pagemap


def anonymous_memory() -> FileIO:
    # conda's Python has no os.memfd_create, since it is built against an older C library than it runs on.
    if (create := getattr(_libc(), "memfd_create", None)) is None:
        return tempfile.TemporaryFile(buffering=0)
    if (descriptor := create(b"trainref-loader", _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return FileIO(descriptor, "r+")


def write_at(file: FileIO, offset: int, pieces: Sequence[memoryview]) -> None:
    """Write the pieces one after another, without joining them first."""
    left, first = list(pieces), 0
    while first < len(left):
        written = os.pwritev(file.fileno(), left[first : first + _MAX_PIECES], offset)
        offset += written
        while first < len(left) and written >= len(left[first]):
            written -= len(left[first])
            first += 1
        if written:
            left[first] = left[first][written:]


def read_at(descriptor: int, offset: int, size: int) -> memoryview:
    buffer = np.empty(size, np.uint8).data
    filled = 0
    while filled < size:
        if not (count := os.preadv(descriptor, [buffer[filled:]], offset + filled)):
            raise EOFError(f"a file has {filled} of the {size} bytes that were expected")
        filled += count
    return buffer


def map_privately(descriptor: int, size: int) -> mmap.mmap:
    """Map a file copy-on-write, without keeping it open."""
    # Before Python 3.13, a file's mmap keeps a descriptor. So put the file in place of an anonymous one.
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    address = _address(memory)
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
    if _libc_mmap()(address, size, access, flags, descriptor, 0) != address:
        number = ctypes.get_errno()
        raise OSError(number, f"cannot map a batch of {size} bytes: {os.strerror(number)}")
    return memory


def written_share(memory: mmap.mmap) -> float:
    """Return the share of a private mapping's pages that a write has copied, or 0 if Linux does not tell."""
    first, count = _address(memory) // mmap.PAGESIZE, len(memory) // mmap.PAGESIZE
    try:
        with FileIO("/proc/self/pagemap") as pagemap:
            pages = np.frombuffer(read_at(pagemap.fileno(), 8 * first, 8 * count), np.uint64)
    except (OSError, EOFError):
        return 0.0
    return float(np.mean(pages & (_PRESENT | _OF_A_FILE) == _PRESENT))


def _address(memory: mmap.mmap) -> int:
    return np.frombuffer(memory, np.uint8).ctypes.data


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


@functools.cache
def _libc_mmap() -> Any:
    pointer, integer = ctypes.c_void_p, ctypes.c_int
    arguments = pointer, ctypes.c_size_t, integer, integer, integer, ctypes.c_long
    return ctypes.CFUNCTYPE(pointer, *arguments, use_errno=True)(("mmap", _libc()))
