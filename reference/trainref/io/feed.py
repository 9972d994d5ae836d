"""The rest of one epoch, from a saved place on, in an order that does not depend on who is faster."""

import zlib
from collections import deque
from collections.abc import Iterator
from copy import copy
from itertools import count, islice
from typing import Any

import numpy as np

from trainref.distributed import get_world_size
from trainref.io.draws import derive_key, keyed_draws
from trainref.io.pool import Pool
from trainref.io.progress import Progress
from trainref.io.rank_change import deals_known_order, rest_of_epoch
from trainref.io.reader import IndexReader, Reading, StreamReader
from trainref.io.sampler import BatchSampler, DistributedBatchSampler
from trainref.io.stream_generators import ShardSeeds, StreamPass


class IndexFeed:
    """A map-style dataset. The worker count may change from batch to batch; no sample is read twice."""

    def __init__(self, reader: IndexReader, sampler: Any, pool: Pool, progress: Progress, rank: int) -> None:
        self._reader = reader
        self._pool = pool
        self._worker_seed = progress.worker_seed()
        draws_key = derive_key(progress.epoch_key("draws"), rank)
        if progress.earlier is None:
            first, batches = 0, _index_lists(sampler, progress.epoch_key("order"))
        else:
            first, batches = progress.earlier.batches, rest_of_epoch(sampler, progress.earlier)
        self._checksums: deque[int] | None = None if deals_known_order(sampler) else deque()
        if self._checksums is not None:
            batches = _checked(batches, progress, self._checksums)
        self._tasks = (
            (derive_key(draws_key, position), indices)
            for position, indices in islice(enumerate(batches, first), progress.position - first, None)
        )
        self._upcoming = next(self._tasks, None)
        self._asked_with: deque[int] = deque()
        self.served_by = 0  # the worker count in force when the last batch was asked for

    @property
    def ended(self) -> bool:
        return self._upcoming is None and not self._asked_with

    def next(self, workers: int) -> Reading | None:
        if self.ended:
            return None
        self._prefetch(workers)
        if not self._asked_with:
            self.served_by = 0
            return self._reader.read(self._pop_task(), in_worker=False)
        reading: Reading = self._pool.take()
        self.served_by = self._asked_with.popleft()
        self._prefetch(workers)
        return reading

    def take_checksum(self) -> int | None:
        """That of the order up to the next batch to be handed out, if the sampler is the user's."""
        return self._checksums.popleft() if self._checksums else None

    def _pop_task(self) -> Any:
        task, self._upcoming = self._upcoming, next(self._tasks, None)
        return task

    def _prefetch(self, workers: int) -> None:
        while self._upcoming is not None and (number := self._pool.free_worker(workers)) is not None:
            self._pool.submit(self._pop_task(), number, workers, self._worker_seed)
            self._asked_with.append(workers)


class StreamFeed:
    """A stream, whose shards take turns batch by batch. Batches before the place are read and dropped."""

    ended = False  # only the next read can tell

    def __init__(self, reader: StreamReader, pool: Pool | None, progress: Progress, rank: int) -> None:
        keys = [derive_key(progress.epoch_key("draws"), rank, shard) for shard in range(progress.shards)]
        passes = [StreamPass(key, progress.epoch, progress.shards, get_world_size()) for key in keys]
        if pool is None:
            self._readings = _read_here(copy(reader), passes[0])
        else:
            self._readings = _read_in_workers(pool, passes, progress.worker_seed())
        skipped = sum(1 for _ in islice(self._readings, progress.position))
        if skipped < progress.position:
            raise ValueError(f"the state is at batch {progress.position}, but the stream has {skipped}")

    def next(self, workers: int) -> Reading | None:
        return next(self._readings, None)


def _read_here(reader: StreamReader, this_pass: StreamPass) -> Iterator[Reading]:
    for number in count():
        reading = reader.read((this_pass, number), in_worker=False)
        if reading is None:
            return
        yield reading


def _read_in_workers(pool: Pool, passes: list[StreamPass], worker_seed: int) -> Iterator[Reading]:
    seeds = ShardSeeds()
    asked: deque[tuple[int, int]] = deque()

    def ask(shard: int, number: int) -> None:
        pool.submit((passes[shard], number), shard, len(passes), worker_seed)
        asked.append((shard, number))

    for number in range(pool.options.prefetch_factor):
        for shard in range(len(passes)):
            ask(shard, number)
    while asked:
        shard, number = asked.popleft()
        if (reading := pool.take()) is not None:
            seeds.check(reading.first_used)
            ask(shard, number + pool.options.prefetch_factor)
            yield reading


def _index_lists(sampler: Any, key: int) -> Iterator[list[Any]]:
    """The sampler's batches. Its draws are keyed, so that a resumed epoch can replay its order."""
    if type(sampler) in (BatchSampler, DistributedBatchSampler) and sampler.sampler is None:
        # These draw once at most, before their first batch.
        with keyed_draws(key):
            batches = iter(sampler)
            first = list(islice(batches, 1))
        yield from first
        yield from batches
        return
    with keyed_draws(key):
        batches = iter(sampler)
    for position in count():
        with keyed_draws(derive_key(key, position)):
            try:
                batch = next(batches)
            except StopIteration:
                return
        yield _as_index_list(batch)


def _checked(batches: Iterator[list[Any]], progress: Progress, checksums: deque[int]) -> Iterator[list[Any]]:
    """Refuses a replay that is not the saved order, and notes the running checksum of each later batch."""
    checksum, count, skipped = 0, 0, progress.position
    for count, indices in enumerate(batches, start=1):
        # The text of another kind of index may have its address.
        plain = [
            int(each) if isinstance(each, int | np.integer) else each if type(each) is str else None
            for each in indices
        ]
        checksum = zlib.crc32(ascii(plain).encode(), checksum)
        if count == skipped and progress.checksum not in (None, checksum):
            raise ValueError(
                f"batch_sampler does not repeat the first {skipped} batches of the saved epoch, so rows "
                "would be repeated or skipped. Its order may depend on random generators and on an `epoch` "
                "with `set_epoch`, but not on what earlier epochs left, such as a list shuffled in place"
            )
        if count > skipped:
            checksums.append(checksum)
        yield indices
    if count < skipped:
        raise ValueError(f"the state is at batch {skipped}, but batch_sampler has {count}")


def _as_index_list(batch: Any) -> list[Any]:
    try:
        indices = list(batch.tolist() if hasattr(batch, "tolist") else batch)
    except TypeError:
        indices = []
    if not indices:
        raise ValueError(f"batch_sampler must yield non-empty lists of indices, found {batch!r}")
    return indices
