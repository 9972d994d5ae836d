"""A worker lends a large array as a file in memory, which the loader maps instead of copying.

A batch that the user holds never changes:
- The worker writes to a file again only once the loader has seen the last array in it go.
- The mapping is private, so what the user writes reaches no other process and no later batch.
- A fork inherits the mapping, and nothing tells when the child is done with it. That file is never reused.

A worker has few files. While all of them are out, its arrays are copied. So they are for a user who
overwrites batches, since a copy on write, page by page, takes several times as long as one of the whole.
"""

import ctypes
import os
import weakref
from collections.abc import Sequence
from io import FileIO
from itertools import count
from mmap import mmap
from typing import NamedTuple

from trainref.io.memory_files import anonymous_memory, map_privately, read_at, write_at, written_share

MIN_BYTES = 4 << 20  # below this, a copy is about as fast
MAX_FILES = 16
SPARE_BATCHES = 3  # beside those that are read ahead: in the user's hands, or on their way back
_MAX_WRITTEN = 0.25  # of a batch's pages

Returned = Sequence[tuple[int, bool]]  # each file's number, and whether it may be written again

# Holds one token, which lasts until the next fork.
_since_fork: dict[None, object] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_since_fork.clear, after_in_parent=_since_fork.clear)


class Lender:
    """The worker's side."""

    def __init__(self, depth: int) -> None:
        self._batches = depth + SPARE_BATCHES
        self._files: dict[int, FileIO] = {}
        self._free: dict[int, int] = {}  # each free file's size
        self._numbers = count()

    def lend(self, pieces: Sequence[memoryview], size: int, arrays_in_batch: int) -> int | None:
        """Write an array to a file and return the file's number, or None if there is no file for it."""
        if self._free:
            number = min(self._free, key=lambda number: abs(self._free[number] - size))
        elif len(self._files) < min(MAX_FILES, self._batches * arrays_in_batch):
            number = next(self._numbers)
        else:
            return None
        try:
            if number not in self._files:
                self._files[number] = anonymous_memory()
            elif self._free.pop(number) > 2 * size:
                self._files[number].truncate(size)  # a batch that is kept keeps its whole file
            write_at(self._files[number], 0, pieces)
        except OSError:
            self.take_back([(number, False)])
            return None
        return number

    def descriptor(self, number: int) -> int:
        return self._files[number].fileno()

    def take_back(self, returned: Returned) -> None:
        for number, is_reusable in returned:
            if is_reusable:
                self._free[number] = os.fstat(self.descriptor(number)).st_size
            elif number in self._files:
                self._files.pop(number).close()


class _Loan(NamedTuple):
    memory: mmap
    users: weakref.ref[object]  # the object that all arrays in this memory refer to
    token: object


class Borrower:
    """The loader's side."""

    def __init__(self) -> None:
        self._loans: dict[int, _Loan] = {}
        self._returned: list[tuple[int, bool]] = []
        self._copies = False

    def borrow(self, number: int, descriptor: int, size: int) -> memoryview:
        if self._copies:
            self._returned.append((number, True))
            return read_at(descriptor, 0, size)
        token = _since_fork.setdefault(None, object())
        memory = map_privately(descriptor, size)
        users = (ctypes.c_ubyte * size).from_buffer(memory)
        self._loans[number] = _Loan(memory, weakref.ref(users), token)
        return memoryview(users).cast("B")

    def give_back(self) -> Returned:
        """End the loans that no array uses any more."""
        if not self._loans and not self._returned:
            return ()
        returned, self._returned = self._returned, []
        for number, loan in list(self._loans.items()):
            if loan.users() is None:
                del self._loans[number]
                self._copies = self._copies or written_share(loan.memory) > _MAX_WRITTEN
                returned.append((number, loan.token is _since_fork.get(None)))
        return returned
