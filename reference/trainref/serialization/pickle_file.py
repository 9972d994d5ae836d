"""Paddle's pickle, sealed: a mark at its start, and a version and checksums after its end.

Either the mark or the trailer makes a file ours, and then both must be right. So no single flip or cut lets
one of our files pass as Paddle's, which has no checksum. Every later version keeps the trailer's layout and
its own checksum, so that a reader can tell a newer file from a damaged one.
"""

import io
import pickle
import struct
from typing import BinaryIO

import xxhash

from trainref.serialization.errors import DamagedFileError, check_version
from trainref.serialization.foreign import PICKLE_STARTS, TORCH_START, not_this_format
from trainref.serialization.paddle_layout import mark_tensors
from trainref.serialization.pickle_calls import Calls, CopyBudget
from trainref.serialization.pickle_machine import run_pickle
from trainref.serialization.pickle_tree import StateBuilder
from trainref.serialization.pickle_writer import note, write_pickled
from trainref.serialization.streams import HashingReader, HashingWriter
from trainref.storage import Location, storage_of

VERSION = 1
MANIFEST_VERSION = 2  # the same layout, but the state is in other files

_OPENING = pickle.PROTO + b"\x05" + note("trainref:sealed")
_FIELDS = struct.Struct("<IQ16s")  # version, the pickle's length, the pickle's checksum
_MAGIC = b"TRAINREF"
_TRAILER_BYTES = _FIELDS.size + 8 + len(_MAGIC)


def write(obj: object, file: BinaryIO, version: int | None = None) -> None:
    out = HashingWriter(file)
    out.write(_OPENING)
    write_pickled(obj, out)
    checksum = out.finish()
    file.write(_trailer(_FIELDS.pack(version or VERSION, out.byte_count, checksum)))


def read(file: io.RawIOBase, size: int, *, return_numpy: bool) -> object:
    start = file.read(len(_OPENING))
    file.seek(max(0, size - _TRAILER_BYTES))
    trailer = file.read(_TRAILER_BYTES)
    file.seek(0)
    budget = CopyBudget(size)
    if start == _OPENING or trailer.endswith(_MAGIC):
        root = _read_sealed(file, size, trailer, budget)
    elif start.startswith(PICKLE_STARTS) and not start.startswith(TORCH_START):
        root = run_pickle(HashingReader(file, size), Calls(budget), arrays_in_bytes=True)
        root = mark_tensors(root, size, budget)
    else:
        raise not_this_format(file, "a file from trainref.save or paddle.save")
    return StateBuilder(size, budget, return_numpy=return_numpy).rebuild(root)


def sealed_version(file: io.RawIOBase, size: int) -> int | None:
    """The version in the file's trailer, or None if it has no trailer that is whole."""
    file.seek(max(0, size - _TRAILER_BYTES))
    trailer = file.read(_TRAILER_BYTES)
    file.seek(0)
    fields = trailer[: _FIELDS.size]
    return _FIELDS.unpack(fields)[0] if len(fields) == _FIELDS.size and trailer == _trailer(fields) else None


def is_whole_file(path: Location) -> bool:
    """Whether the trailer says that the file holds its state itself."""
    try:
        with storage_of(path).open(path) as (file, size):
            return sealed_version(file, size) == VERSION
    except OSError:
        return False


def _read_sealed(file: io.RawIOBase, size: int, trailer: bytes, budget: CopyBudget) -> object:
    fields = trailer[: _FIELDS.size]
    if trailer != _trailer(fields):
        raise DamagedFileError("it is cut short or damaged: its checksum trailer is missing or altered")
    version, length, checksum = _FIELDS.unpack(fields)
    check_version(version, MANIFEST_VERSION)
    if size != length + _TRAILER_BYTES:
        raise DamagedFileError(f"it is damaged: it has {size} bytes, expected {length + _TRAILER_BYTES}")
    source = HashingReader(file, length)
    root = run_pickle(source, Calls(budget), arrays_in_bytes=False)
    source.verify(checksum.hex())
    return root


def _trailer(fields: bytes) -> bytes:
    return fields + xxhash.xxh3_64_digest(fields) + _MAGIC
