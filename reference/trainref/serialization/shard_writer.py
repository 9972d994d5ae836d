"""Writes one rank's shard: a safetensors file of ours, whose last two entries are bytes.

STATE is a sealed pickle of the rank's state, in which each array is a number in a table. CHECKSUMS has the
XXH3-64 of each block of the data before it, so that a reader can verify a part without reading the rest.
"""

import io
import itertools
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np
import xxhash

from trainref.device import Array, DType, to_host
from trainref.serialization import pickle_file
from trainref.serialization.manifest import ShardRecord
from trainref.serialization.safetensors_header import DTYPE_CODES, HeaderEntry, encode_header, sealed
from trainref.serialization.streams import CHANGED_WHILE_SAVED, WRITEBACK_BYTES, blocks_of
from trainref.serialization.values import DICT_TYPES, SEQUENCE_TYPES, KeyPath, is_array
from trainref.storage import Location, storage_of
from trainref.storage.atomic import start_writeback
from trainref.tensor import Tensor

STATE, CHECKSUMS = "#state", "#checksums"
BLOCK_BYTES = 256 * 1024
HEADER_LENGTH = struct.Struct("<Q")

Write = tuple[int, Any]  # an offset in the file, and the bytes for it


class Piece(NamedTuple):
    """What one rank writes of an array that the ranks share: its flat elements from `start` on."""

    start: int
    values: Array


def leaves(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield all that is no container, with the keys that lead to it."""
    if type(value) in DICT_TYPES or type(value) in SEQUENCE_TYPES:
        for key, item in value.items() if type(value) in DICT_TYPES else enumerate(value):
            yield from leaves(item, (*path, key))
    else:
        yield path, value


def mapped(value: Any, convert: Callable[[KeyPath, Any], Any], path: KeyPath = ()) -> Any:
    """Return new containers, with each of the `leaves` converted."""
    kind = type(value)
    if kind in DICT_TYPES:
        return kind({key: mapped(item, convert, (*path, key)) for key, item in value.items()})
    if kind in SEQUENCE_TYPES:
        return kind([mapped(item, convert, (*path, index)) for index, item in enumerate(value)])
    return convert(path, value)


def array_in(leaf: Any) -> Array | None:
    return leaf.array if isinstance(leaf, Tensor) else leaf if is_array(leaf) else None


def shard_entries(
    state: Any, shared: Mapping[int, tuple[KeyPath, Piece]]
) -> tuple[dict[str, Array], dict[KeyPath, str]]:
    """Return a shard's arrays by name, uncopied, and the name of the entry for each path that has one.

    `shared` has, by the id of each array that the ranks share, its path and this rank's piece of it. Such a
    piece is written whether or not `state` holds that array.
    """
    entries: dict[str, Array] = {}
    names: dict[KeyPath, str] = {}
    table: list[tuple[str, bool, Any, list[int]]] = []
    numbers: dict[int, Any] = {}
    for path, (start, values) in shared.values():
        if values.size:
            names[path] = f"{_key(path)}[{start}:{start + values.size}]"
            entries[names[path]] = values

    def numbered(path: KeyPath, leaf: Any) -> Any:
        if (array := array_in(leaf)) is None:
            return leaf
        if id(array) not in numbers:
            numbers[id(array)] = np.array(len(table), np.int64)
            is_shared = id(array) in shared
            key = _key(shared[id(array)][0] if is_shared else path)
            table.append((key, is_shared, np.empty(0, array.dtype), list(array.shape)))
            if not is_shared:
                names[path], entries[key] = key, array
        if not isinstance(leaf, Tensor):
            return numbers[id(array)]
        tensor = Tensor(numbers[id(array)])
        tensor.name = leaf.name
        return tensor

    pickled = io.BytesIO()
    pickle_file.write({"state": mapped(state, numbered), "arrays": table}, pickled)
    return entries | {STATE: np.frombuffer(pickled.getbuffer(), np.uint8)}, names


def _key(path: KeyPath) -> str:
    """Different paths get different names, none with a bracket."""
    return "/".join(
        quote(key, safe="", errors="surrogatepass") if isinstance(key, str) else f"#{key}" for key in path
    )


def shard_checksum(header: bytes, block_checksums: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(header + block_checksums)


class ShardEncoder:
    """Gives the writes that make a shard, copying at most a block at a time. Then it has the `record`."""

    record: ShardRecord

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self._arrays = arrays

    def __iter__(self) -> Iterator[Write]:
        self._whole = xxhash.xxh3_128()
        self._block, self._block_fill = xxhash.xxh3_64(), 0
        self._checksums = bytearray()
        entries = self._layout()
        header = encode_header(entries)
        offset = HEADER_LENGTH.size + len(header)
        for entry in entries[:-1]:
            for block in blocks_of(self._arrays[entry.name]):
                data = np.ascontiguousarray(to_host(block)).reshape(-1).view(np.uint8).data
                self._hash(data)
                yield offset, data
                offset += len(data)
        checksums = bytes(self._checksums) + (self._block.digest() if self._block_fill else b"")
        self._whole.update(checksums)
        yield offset, checksums
        header = sealed(header, self._whole.hexdigest())
        yield 0, HEADER_LENGTH.pack(len(header)) + header
        self.record = ShardRecord(offset + len(checksums), shard_checksum(header, checksums))

    def _layout(self) -> list[HeaderEntry]:
        """With the widest dtypes first, every tensor is aligned for readers that map the file."""
        forms = {name: _stored_form(array) for name, array in self._arrays.items()}
        names = sorted(forms, key=lambda name: -forms[name][0].itemsize)
        edges = list(itertools.accumulate((self._arrays[name].nbytes for name in names), initial=0))
        checksum_bytes = 8 * -(-edges[-1] // BLOCK_BYTES)
        forms[CHECKSUMS] = np.dtype(np.uint8), (checksum_bytes,)
        spans = itertools.pairwise([*edges, edges[-1] + checksum_bytes])
        return [
            HeaderEntry(name, *forms[name], start, end, is_tensor=True)
            for name, (start, end) in zip([*names, CHECKSUMS], spans, strict=True)
        ]

    def _hash(self, data: memoryview) -> None:
        self._whole.update(data)
        while data:
            part, data = data[: BLOCK_BYTES - self._block_fill], data[BLOCK_BYTES - self._block_fill :]
            self._block.update(part)
            self._block_fill += len(part)
            if self._block_fill == BLOCK_BYTES:
                self._checksums += self._block.digest()
                self._block, self._block_fill = xxhash.xxh3_64(), 0


def _stored_form(array: Array) -> tuple[DType, tuple[int, ...]]:
    """What safetensors has no dtype for is stored as bytes. The table has the real dtype."""
    if array.dtype.name in DTYPE_CODES and array.dtype.byteorder != ">":
        return array.dtype, array.shape
    return np.dtype(np.uint8), (array.nbytes,)


def write_shard(path: Location, writes: Iterable[Write]) -> None:
    """Create the file and sync it. It needs no temporary name: it counts only once a manifest names it."""
    try:
        with storage_of(path).create(path) as file:
            position, next_writeback = 0, WRITEBACK_BYTES
            for offset, data in writes if file.seekable() else _header_first(writes):
                if offset != position:
                    file.seek(offset)
                position = offset + file.write(data)
                if position >= next_writeback:
                    start_writeback(file)
                    next_writeback = position + WRITEBACK_BYTES
    except OSError as error:
        error.filename = str(path)  # a failed write does not carry it
        raise


def _header_first(writes: Iterable[Write]) -> Iterator[Write]:
    """The header has the data's checksum and is made last, so this goes through an encoder twice."""
    (header,) = (write for write in writes if write[0] == 0)
    yield header
    for write in writes:
        if write[0]:
            yield write
        elif write != header:
            raise RuntimeError(CHANGED_WHILE_SAVED)
