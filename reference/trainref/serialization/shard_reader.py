"""Reads any part of a sharded snapshot, and verifies what it reads against the manifest.

A shard is opened only when something in it is needed. Nothing is allocated for a size that the files lack.
"""

from __future__ import annotations

import contextlib
import io
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
import xxhash

from trainref.device import DType, current_device
from trainref.device.base import HostArray
from trainref.device.current import staying_on_host
from trainref.serialization import pickle_file
from trainref.serialization.dtypes import checked_shape
from trainref.serialization.errors import DamagedFileError, DamagedShardError
from trainref.serialization.manifest import Manifest, shard_name
from trainref.serialization.safetensors_header import MAX_HEADER_BYTES, HeaderEntry, decode_header
from trainref.serialization.shard_writer import (
    BLOCK_BYTES,
    CHECKSUMS,
    HEADER_LENGTH,
    STATE,
    array_in,
    mapped,
    shard_checksum,
)
from trainref.storage import Location, storage_of
from trainref.storage.base import NotRegularFileError
from trainref.tensor import Tensor

# Fills the buffer from an offset in a rank's shard.
Fetch = Callable[[int, int, memoryview], None]

_PIECE_NAME = re.compile(r"([^\[]*)\[([0-9]{1,19}):[0-9]{1,19}\]")
_FETCH_BYTES = 4 * BLOCK_BYTES  # little enough to be hashed while it is in the CPU's cache
_MAX_NAMED = 8


@dataclass(frozen=True, eq=False)
class Unread:
    """An array that is still on disk: in one rank's shard or, if `rank` is None, in pieces."""

    key: str
    rank: int | None
    dtype: DType
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class UnreadLeaf:
    """Stands in a state for an array, or for a tensor of this name."""

    array: Unread
    tensor_name: str | None

    def holding(self, values: Any) -> Any:
        if self.tensor_name is None:
            return values
        tensor = Tensor(values)
        tensor.name = self.tensor_name
        return tensor


class ShardFiles:
    """The files that a manifest names, in `parent`."""

    def __init__(self, manifest: Manifest, parent: Location) -> None:
        self.manifest, self.folder = manifest, parent / manifest.folder_name
        self._storage = storage_of(parent)
        self._opener = self._storage.opener()

    def check_sizes(self) -> None:
        """Raise if a shard is missing or has another size. This reads none."""
        problems = []
        for rank, record in enumerate(self.manifest.shards):
            try:
                with self._open(rank) as (_, size):
                    if size != record.size:
                        raise DamagedFileError(f"has {size} bytes, not {record.size}")
            except DamagedFileError as error:
                problems.append(f"{shard_name(rank)} {error}")
        if not problems:
            return
        more = f", and {len(problems) - _MAX_NAMED} more" if len(problems) > _MAX_NAMED else ""
        advice = (
            ". This file is only a manifest: copy that folder with it, or make one self-contained file "
            "with trainref.save(trainref.load(ORIGINAL), COPY)"
        )
        raise DamagedShardError(
            f"its shards belong in {self.folder}, but {', '.join(problems[:_MAX_NAMED])}{more}"
            + ("" if self._storage.is_folder(self.folder) else advice)
        )

    def fetch(self, rank: int, offset: int, out: memoryview) -> None:
        with self._open(rank) as (file, _):
            file.seek(offset)
            while out:
                if not (count := file.readinto(out)):
                    raise DamagedFileError("is cut short")
                out = out[count:]

    @contextlib.contextmanager
    def _open(self, rank: int) -> Iterator[tuple[io.RawIOBase, int]]:
        path = self.folder / shard_name(rank)
        try:
            with self._opener(path) as opened:
                yield opened
        except NotRegularFileError:
            raise DamagedFileError("is not a regular file") from None
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise DamagedFileError("is missing") from None
        except OSError as error:
            error.filename = str(path)
            raise


class _Shard(NamedTuple):
    entries: dict[str, HeaderEntry]
    data_start: int
    checksums: bytes


class ShardReader:
    """Call `check_sizes` on the files first. `first` is the shard in which to start looking for a piece."""

    def __init__(self, manifest: Manifest, fetch: Fetch, first: int = 0) -> None:
        self.fetch, self._manifest = fetch, manifest
        self._shards: dict[int, _Shard] = {}
        self._states: dict[int, dict[str, Any]] = {}
        self._unopened = sorted(range(len(manifest.shards)), key=lambda rank: -abs(rank - first))
        self._pieces: dict[str, list[tuple[int, int, HeaderEntry]]] = defaultdict(list)  # start, rank, entry
        self._unclaimed_bytes = sum(record.size for record in manifest.shards)
        self._arrays: dict[tuple[str, int | None], Unread] = {}
        self._last_block: tuple[int, int, memoryview] | None = None  # shared by neighbouring arrays

    def state(self, rank: int) -> dict[str, Any]:
        """Return a rank's state, with an `UnreadLeaf` for each tensor and array."""
        if rank not in self._states:
            with self._blaming(rank):
                self._states[rank] = self._read_state(rank)
        return self._states[rank]

    def read(self, array: Unread) -> HostArray:
        values = np.empty(array.size, array.dtype)
        self.read_into(array, 0, values)
        return values.reshape(array.shape)

    def read_into(self, array: Unread, start: int, out: HostArray) -> None:
        """Fill the flat `out` with the array's elements from `start` on."""
        buffer, item = out.view(np.uint8).data, array.dtype.itemsize
        while buffer:
            first, rank, entry = self._piece_at(array, start)
            offset = entry.start + (start - first) * item
            count = min((entry.end - offset) // item * item, len(buffer))
            with self._blaming(rank):
                self._read_data(rank, offset, buffer[:count])
            start, buffer = start + count // item, buffer[count:]

    def _piece_at(self, array: Unread, index: int) -> tuple[int, int, HeaderEntry]:
        """Find the entry that holds an element. Shards are opened, the nearest first, until one has it."""
        if array.rank is not None:
            return 0, array.rank, self._shards[array.rank].entries[array.key]
        pieces, seen = self._pieces[array.key], 0
        while True:
            for first, rank, entry in pieces[seen:]:
                if first <= index < first + (entry.end - entry.start) // array.dtype.itemsize:
                    return first, rank, entry
            if not self._unopened:
                raise DamagedShardError(f"no shard holds element {index} of {array.key[:100]!r}")
            seen = len(pieces)
            with self._blaming(self._unopened[-1]):
                self._shard(self._unopened[-1])
            self._unopened.pop()

    def _shard(self, rank: int) -> _Shard:
        if rank in self._shards:
            return self._shards[rank]
        size, checksum = self._manifest.shards[rank]
        (length,) = HEADER_LENGTH.unpack(self._fetched(rank, 0, HEADER_LENGTH.size))
        if length > min(MAX_HEADER_BYTES, size - HEADER_LENGTH.size):
            raise DamagedFileError(f"is damaged: its header claims {length} bytes")
        header, data_start = self._fetched(rank, HEADER_LENGTH.size, length), HEADER_LENGTH.size + length
        try:
            entries = {entry.name: entry for entry in decode_header(header)[0]}
        except DamagedFileError as error:
            raise DamagedFileError(f"cannot be read: {error}") from None
        last = entries.pop(CHECKSUMS, None)
        if (
            last is None
            or STATE not in entries
            or last.end != size - data_start
            or last.end - last.start != 8 * -(-last.start // BLOCK_BYTES)
            or not all(0 <= entry.start <= entry.end <= last.start for entry in entries.values())
        ):
            raise DamagedFileError("is not the shard that was saved: its entries do not fit its size")
        checksums = self._fetched(rank, data_start + last.start, last.end - last.start)
        if shard_checksum(header, checksums) != checksum:
            raise DamagedFileError("is damaged, or from another save: its checksum is not the manifest's")
        for name, entry in entries.items():
            if match := _PIECE_NAME.fullmatch(name):
                self._pieces[match[1]].append((int(match[2]), rank, entry))
        self._shards[rank] = _Shard(entries, data_start, checksums)
        return self._shards[rank]

    def _fetched(self, rank: int, offset: int, count: int) -> bytes:
        buffer = bytearray(count)
        self.fetch(rank, offset, memoryview(buffer))
        return bytes(buffer)

    def _read_data(self, rank: int, offset: int, out: memoryview) -> None:
        """Whole blocks go straight into `out`. The two at its ends are read aside, to be verified whole."""
        shard = self._shards[rank]
        data_bytes = self._manifest.shards[rank].size - shard.data_start - len(shard.checksums)
        while out:
            block, skip = divmod(offset, BLOCK_BYTES)
            if not skip and len(out) >= BLOCK_BYTES:
                count = min(len(out) // BLOCK_BYTES * BLOCK_BYTES, _FETCH_BYTES)
                self._read_blocks(rank, block, out[:count])
            else:
                if self._last_block is None or self._last_block[:2] != (rank, block):
                    aside = memoryview(bytearray(min(BLOCK_BYTES, data_bytes - block * BLOCK_BYTES)))
                    self._read_blocks(rank, block, aside)
                    self._last_block = rank, block, aside
                count = min(len(out), BLOCK_BYTES - skip)
                out[:count] = self._last_block[2][skip : skip + count]
            offset, out = offset + count, out[count:]

    def _read_blocks(self, rank: int, first: int, out: memoryview) -> None:
        shard = self._shards[rank]
        self.fetch(rank, shard.data_start + first * BLOCK_BYTES, out)
        for block, start in enumerate(range(0, len(out), BLOCK_BYTES), first):
            expected = shard.checksums[8 * block : 8 * block + 8]
            if xxhash.xxh3_64_digest(out[start : start + BLOCK_BYTES]) != expected:
                raise DamagedFileError(f"is damaged: block {block} does not match its checksum")

    def _read_state(self, rank: int) -> dict[str, Any]:
        entry = self._shard(rank).entries[STATE]
        pickled = bytearray(entry.end - entry.start)
        self._read_data(rank, entry.start, memoryview(pickled))
        try:
            with staying_on_host():
                found = pickle_file.read(cast(Any, io.BytesIO(pickled)), len(pickled), return_numpy=False)
        except DamagedFileError as error:
            raise DamagedFileError(f"has a state that cannot be read: {error}") from None
        match found:
            case {"state": dict(state), "arrays": list(rows)}:
                table = [self._unread(rank, row) for row in rows]
            case _:
                raise DamagedFileError("is damaged: it has no state or no table of arrays")
        if type(state.get("iteration")) is not int or state["iteration"] != self._manifest.iteration:
            raise DamagedFileError(f"does not hold iteration {self._manifest.iteration}")

        def unread_leaf(_: object, leaf: Any) -> Any:
            if (number := array_in(leaf)) is None:
                return leaf
            if number.shape or number.dtype.kind != "i" or not 0 <= number < len(table):
                raise DamagedFileError("is damaged: its state has an array that its table lacks")
            return UnreadLeaf(table[int(number)], leaf.name if isinstance(leaf, Tensor) else None)

        return dict(mapped(state, unread_leaf))

    def _unread(self, rank: int, row: object) -> Unread:
        match row:
            case (str(key), bool(is_shared), np.ndarray(dtype=dtype), list(shape)) if len(shape) <= 64:
                byte_count = math.prod(size for size in shape if type(size) is int) * dtype.itemsize
            case _:
                raise DamagedFileError("is damaged: its table of arrays has a row of another form")
        array = Unread(key, None if is_shared else rank, dtype, checked_shape(shape, dtype, byte_count))
        entry = self._shards[rank].entries.get(key)
        if not is_shared and (entry is None or entry.end - entry.start != byte_count):
            raise DamagedFileError(f"is damaged: it lacks the {byte_count} bytes of {key[:100]!r}")
        if (key, array.rank) not in self._arrays:
            if byte_count > self._unclaimed_bytes:
                raise DamagedFileError(f"is damaged: {key[:100]!r} claims more bytes than the shards have")
            self._unclaimed_bytes -= byte_count
        return self._arrays.setdefault((key, array.rank), array)

    @contextlib.contextmanager
    def _blaming(self, rank: int) -> Iterator[None]:
        try:
            yield
        except DamagedFileError as error:
            path = f"{self._manifest.folder_name}/{shard_name(rank)}"
            raise DamagedShardError(f"its shard {path} {error}") from None


def read_whole(manifest: Manifest, path: Location, *, return_numpy: bool) -> dict[str, Any]:
    """Join the shards into what a single file would hold: rank 0's state, and the others' under "ranks"."""
    storage = storage_of(path)
    if (target := storage.link_target(path)) and not storage.is_folder(path.parent / manifest.folder_name):
        path = target
    files = ShardFiles(manifest, path.parent)
    files.check_sizes()
    reader = ShardReader(manifest, files.fetch)
    first, *others = map(reader.state, range(len(manifest.shards)))
    arrays: dict[Unread, HostArray] = {}
    loaded: dict[UnreadLeaf, Any] = {}

    def read(_: object, leaf: Any) -> Any:
        if not isinstance(leaf, UnreadLeaf):
            return leaf
        if leaf.array not in arrays:
            arrays[leaf.array] = reader.read(leaf.array)
        if return_numpy or leaf.tensor_name is None:
            return arrays[leaf.array]
        if leaf not in loaded:
            loaded[leaf] = leaf.holding(current_device().upload(arrays[leaf.array]))
        return loaded[leaf]

    return dict(mapped({**first, "ranks": others}, read))
