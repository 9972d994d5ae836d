"""Yields the rest of an epoch from a saved position, in an order that does not depend on worker speed."""

import zlib
from collections import deque
from collections.abc import Iterator
from copy import copy
from itertools import chain, count, islice
from typing import Any

import numpy as np

from trainref.distributed import get_world_size
from trainref.generators.seeding import derive_key, seeded
from trainref.io.fetch import Fetched, MapFetcher, RowFetcher, StreamFetcher
from trainref.io.pool import Pool
from trainref.io.progress import EpochProgress
from trainref.io.rank_change import rest_of_epoch
from trainref.io.sampler import BatchSampler, DistributedBatchSampler, is_builtin_sampler
from trainref.io.sharded_stream import Row
from trainref.io.shuffle_buffer import StreamPosition
from trainref.io.stream_generators import ShardSeeds, StreamPass

_BURST_TASKS, _BURST_INDICES = 32, 4096


class TaskPrefetcher:
    """Any worker can do any task, so their number may change between batches, and no sample is read twice."""

    def __init__(self, fetcher: MapFetcher, tasks: Iterator[Any], pool: Pool, worker_seed: int) -> None:
        self._fetcher = fetcher
        self._tasks = tasks
        self._pool = pool
        self._worker_seed = worker_seed
        self._upcoming = next(self._tasks, None)
        self._worker_counts: deque[int] = deque()
        self.worker_count = 0  # when the last batch was requested

    @property
    def ended(self) -> bool:
        return self._upcoming is None and not self._worker_counts

    def next(self, workers: int) -> Fetched | None:
        if self._upcoming is None and not self._worker_counts:
            return None
        if not self._worker_counts or self._worker_counts[-1] != workers:
            self._prefetch(workers)
        if not self._worker_counts:
            self.worker_count = 0
            return self._fetcher.fetch(self._pop_task(), in_worker=False)
        fetched: Fetched = self._pool.take()
        self.worker_count = self._worker_counts.popleft()
        self._prefetch(workers)
        return fetched

    def _pop_task(self) -> Any:
        task, self._upcoming = self._upcoming, next(self._tasks, None)
        return task

    def _prefetch(self, workers: int) -> None:
        while self._upcoming is not None and (number := self._pool.free_worker(workers)) is not None:
            self._pool.submit(self._pop_task(), number, workers, self._worker_seed)
            self._worker_counts.append(workers)


class MapPrefetcher(TaskPrefetcher):
    """For a map-style dataset."""

    def __init__(
        self, fetcher: MapFetcher, sampler: Any, pool: Pool, progress: EpochProgress, rank: int
    ) -> None:
        draws_key = derive_key(progress.epoch_key("draws"), rank)
        if progress.earlier is None:
            first, batches = 0, _index_lists(sampler, progress.epoch_key("order"))
        else:
            first, batches = progress.earlier.batches, rest_of_epoch(sampler, progress.earlier)
        self._checksums: deque[int] | None = None if is_builtin_sampler(sampler) else deque()
        if self._checksums is not None:
            batches = _verified_order(batches, progress, self._checksums)
        tasks: Iterator[Any] = (
            (derive_key(draws_key, position), indices)
            for position, indices in islice(enumerate(batches, first), progress.position - first, None)
        )
        if self._checksums is None:
            tasks = _in_bursts(tasks, min(_BURST_TASKS, _BURST_INDICES // sampler.batch_size + 1))
        super().__init__(fetcher, tasks, pool, progress.worker_seed())

    def take_checksum(self) -> int | None:
        """Return the checksum of the indices up to the next batch, if the sampler is a custom one."""
        return self._checksums.popleft() if self._checksums else None


class ShardedPrefetcher(TaskPrefetcher):
    """For a ShardedStream. The rows are read here, and the workers turn them into batches."""

    def __init__(
        self,
        fetcher: RowFetcher,
        batches: Iterator[tuple[list[Row], StreamPosition]],
        pool: Pool,
        progress: EpochProgress,
    ) -> None:
        draws_key = derive_key(progress.epoch_key("draws"), fetcher.dataset.local_rank)
        # No reference to `self` in the generator: a cycle would keep the workers after a `break`.
        positions = self._positions = deque[StreamPosition]()

        def tasks(first: int) -> Iterator[tuple[int, list[Row]]]:
            for number, (rows, position) in enumerate(batches, first):
                positions.append(position)
                yield derive_key(draws_key, number), rows

        super().__init__(fetcher, tasks(progress.position), pool, progress.worker_seed())

    @property
    def ended(self) -> bool:
        """As with any loader that has no length, the epoch ends at the read after its last batch."""
        return False

    def take_position(self) -> StreamPosition:
        """Return the position after the batch that `next` has returned. The reading is further ahead."""
        return self._positions.popleft()


class StreamPrefetcher:
    """For a stream, whose shards take turns. The batches before the saved position are read and dropped."""

    ended = False  # only the next read can tell

    def __init__(self, fetcher: StreamFetcher, pool: Pool | None, progress: EpochProgress, rank: int) -> None:
        keys = [derive_key(progress.epoch_key("draws"), rank, shard) for shard in range(progress.shards)]
        passes = [StreamPass(key, progress.epoch, progress.shards, get_world_size()) for key in keys]
        if pool is None:
            self._batches = _fetch_in_process(copy(fetcher), passes[0])
        else:
            self._batches = _fetch_in_workers(pool, passes, progress.worker_seed())
        skipped = sum(1 for _ in islice(self._batches, progress.position))
        if skipped < progress.position:
            raise ValueError(f"the state is at batch {progress.position}, but the stream has {skipped}")

    def next(self, workers: int) -> Fetched | None:
        return next(self._batches, None)


def _fetch_in_process(fetcher: StreamFetcher, this_pass: StreamPass) -> Iterator[Fetched]:
    for number in count():
        fetched = fetcher.fetch((this_pass, number), in_worker=False)
        if fetched is None:
            return
        yield fetched


def _fetch_in_workers(pool: Pool, passes: list[StreamPass], worker_seed: int) -> Iterator[Fetched]:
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
        if (fetched := pool.take()) is not None:
            seeds.check(fetched.first_used)
            ask(shard, number + pool.options.prefetch_factor)
            yield fetched


def _in_bursts(tasks: Iterator[Any], size: int) -> Iterator[Any]:
    """Make several tasks at a time. Between batches, the code that makes one has left the CPU's caches."""
    return chain.from_iterable(iter(lambda: list(islice(tasks, size)), []))


def _index_lists(sampler: Any, key: int) -> Iterator[list[Any]]:
    """Yield the sampler's batches. Its random draws are seeded, so a resumed epoch repeats its order."""
    if type(sampler) in (BatchSampler, DistributedBatchSampler) and sampler.sampler is None:
        # These draw once at most, before their first batch.
        with seeded(key):
            batches = iter(sampler)
            first = list(islice(batches, 1))
        yield from first
        yield from batches
        return
    with seeded(key):
        batches = iter(sampler)
    for position in count():
        with seeded(derive_key(key, position)):
            try:
                batch = next(batches)
            except StopIteration:
                return
        yield _as_index_list(batch)


def _verified_order(
    batches: Iterator[list[Any]], progress: EpochProgress, checksums: deque[int]
) -> Iterator[list[Any]]:
    """Raise if the replayed batches differ from the saved ones, and record a running checksum of the rest."""
    checksum, count, skipped = 0, 0, progress.position
    for count, indices in enumerate(batches, start=1):
        # The repr of any other kind of index may contain its address.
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
