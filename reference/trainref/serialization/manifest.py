"""The small file that commits a sharded snapshot, by naming one save's folder and the checksums of its files.

It is a sealed pickle of version 2, so a release that knows no shards refuses it. It holds no path: the names
follow from the iteration and the save's id.
"""

from __future__ import annotations

import io
import os
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainref.device.current import staying_on_host
from trainref.serialization import pickle_file
from trainref.serialization.errors import DamagedFileError, NewerFormatError
from trainref.storage import Location, storage_of

FOLDER_NAME = re.compile(r"snapshot_iter_(0|[1-9][0-9]*)\.[0-9a-f]{12}\.shards")
SHARD_NAME = re.compile(r"rank_(0|[1-9][0-9]*)\.safetensors")

_SAVE_ID = re.compile(r"[0-9a-f]{12}")
_MAX_BYTES = 64 * 2**20


class ShardRecord(NamedTuple):
    """`checksum` is of the shard's header and block checksums, which between them cover all of it."""

    size: int
    checksum: str


@dataclass(frozen=True)
class Manifest:
    iteration: int
    save_id: str
    shards: tuple[ShardRecord, ...]  # in rank order
    observation: dict[str, Any]  # rank 0's reported values, so that keep_best reads no shard
    is_finite: bool  # whether all weights and moments are, on all ranks

    @property
    def folder_name(self) -> str:
        return folder_name(self.iteration, self.save_id)


def new_save_id() -> str:
    return os.urandom(6).hex()


def folder_name(iteration: int, save_id: str) -> str:
    return f"snapshot_iter_{iteration}.{save_id}.shards"


def shard_name(rank: int) -> str:
    return f"rank_{rank}.safetensors"


def write_manifest(manifest: Manifest, path: Location) -> None:
    fields = {**vars(manifest), "shards": [list(record) for record in manifest.shards]}
    with storage_of(path).replace(path) as file:
        pickle_file.write(fields, file, pickle_file.MANIFEST_VERSION)


def read_manifest(path: Location) -> Manifest | None:
    """Return None for a file that does not end as a manifest does."""
    try:
        with storage_of(path).open(path) as (file, size):
            return manifest_in(file, size)
    except (DamagedFileError, NewerFormatError) as error:
        raise type(error)(f"cannot load {path}: {error}") from error.__cause__


def manifest_in(file: io.RawIOBase, size: int) -> Manifest | None:
    if pickle_file.sealed_version(file, size) != pickle_file.MANIFEST_VERSION:
        return None
    if size > _MAX_BYTES:
        raise DamagedFileError(f"it is a manifest of {size} bytes; the limit is {_MAX_BYTES}")
    with staying_on_host():
        fields = pickle_file.read(file, size, return_numpy=True)
    match fields:
        case {
            "iteration": int(iteration),
            "save_id": str(save_id),
            "shards": list(shards),
            "observation": dict(observation),
            "is_finite": bool(is_finite),
        } if 0 <= iteration < 2**63 and _SAVE_ID.fullmatch(save_id) and shards:
            return Manifest(int(iteration), save_id, tuple(map(_record, shards)), observation, is_finite)
    raise DamagedFileError("it is damaged: it is a manifest without a valid iteration, id or list of shards")


def _record(fields: object) -> ShardRecord:
    match fields:
        case [int(size), str(checksum)] if 0 < size < 2**63:
            return ShardRecord(size, checksum)
    raise DamagedFileError("it is damaged: its record of a shard is not a size and a checksum")
