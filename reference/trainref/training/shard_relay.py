"""Rank 0 writes and reads for the ranks that cannot reach its folder, in turn and a block at a time."""

from collections.abc import Iterable, Iterator

from trainref.distributed.agreement import sendable
from trainref.distributed.group import ProcessGroup
from trainref.serialization.shard_reader import ShardFiles
from trainref.serialization.shard_writer import Write, write_shard
from trainref.storage import Location

_WRITING, _READING = "the sending of a shard to rank 0", "the reading of a shard through rank 0"


def send_writes(group: ProcessGroup, writes: Iterable[Write]) -> None:
    try:
        for offset, data in writes:
            group.send_object(_WRITING, (offset, bytes(data)), 0)
    finally:
        group.send_object(_WRITING, None, 0)


def write_for(group: ProcessGroup, rank: int, path: Location) -> None:
    """Write what `rank` gives to `send_writes`. After an error the rest is still taken, or it would wait."""
    writes: Iterator[Write] = iter(lambda: group.receive_object(_WRITING, rank), None)
    try:
        write_shard(path, writes)
    except Exception:
        for _ in writes:
            pass
        raise


def fetch_through_first(group: ProcessGroup, shard: int, offset: int, out: memoryview) -> None:
    group.send_object(_READING, (shard, offset, len(out)), 0)
    answer = group.receive_object(_READING, 0)
    if isinstance(answer, Exception):
        raise answer
    out[:] = answer


def stop_fetching(group: ProcessGroup) -> None:
    group.send_object(_READING, None, 0)


def read_for(group: ProcessGroup, rank: int, files: ShardFiles) -> None:
    """Answer `rank` until it calls `stop_fetching`. Errors are its to raise."""
    for shard, offset, count in iter(lambda: group.receive_object(_READING, rank), None):
        answer: bytearray | Exception
        try:
            answer = data = bytearray(count)
            files.fetch(shard, offset, memoryview(data))
        except Exception as error:
            answer = sendable(error)
        group.send_object(_READING, answer, rank)
