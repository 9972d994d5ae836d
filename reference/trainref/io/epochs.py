"""A loader's iterators, and the state that lasts from one epoch to the next."""

import weakref
from typing import Any

from trainref.device import Place, device_at
from trainref.generators.references import Opaque
from trainref.io.collate import to_tensor_batch
from trainref.io.pool import Pool, WorkerOptions
from trainref.io.prefetch import MapPrefetcher, ShardedPrefetcher, StreamPrefetcher
from trainref.io.progress import EpochProgress
from trainref.io.source import Source
from trainref.io.tuning import Stopwatch, Tuning


class Epochs(Opaque):
    """`progress` is the latest epoch's. Iterators are weak references, so `break` ends their workers."""

    def __init__(
        self,
        source: Source,
        options: WorkerOptions,
        workers: int,
        key: int,
        place: Place | str | None,
    ) -> None:
        self.source = source
        self.options = options
        self.workers = workers
        self.place = place
        self.tuning: Tuning | None = None
        self.progress = EpochProgress(key)
        self.iterators: weakref.WeakSet[EpochIterator] = weakref.WeakSet()
        self._kept_pool: Pool | None = None

    def begin(self) -> EpochProgress:
        if self.progress.opened:  # the last epoch was left unfinished
            self.progress = self.progress.following_epoch()
        return self.progress

    def finish(self, progress: EpochProgress, pool: Pool) -> None:
        if self.progress is progress:
            self.progress = progress.following_epoch()
        if self.options.persistent and self.workers and self._kept_pool is None:
            self._kept_pool = pool
        else:
            pool.close()

    def take_pool(self) -> Pool:
        pool, self._kept_pool = self._kept_pool, None
        return pool or Pool(self.source.fetcher, self.options)

    def restore(self, progress: EpochProgress) -> None:
        self.close()
        self.source.restore(progress)
        self.progress = progress
        for iterator in self.iterators:
            iterator.progress = None

    def close(self) -> None:
        for iterator in list(self.iterators):
            iterator.close()
        if self._kept_pool is not None:
            self.take_pool().close()


class EpochIterator(Opaque):
    """Yields one epoch's batches. After `close` or an error, `next` continues after the last batch."""

    def __init__(self, epochs: Epochs) -> None:
        self.progress: EpochProgress | None = None  # the first `next` begins an epoch
        self._epochs = epochs
        self._pool: Pool | None = None
        self._prefetcher: MapPrefetcher | ShardedPrefetcher | StreamPrefetcher | None = None
        self._finished = False
        self._stopwatch = Stopwatch()
        epochs.iterators.add(self)

    def __iter__(self) -> "EpochIterator":
        return self

    def __next__(self) -> Any:
        if self._finished:
            raise StopIteration
        try:
            return self._next_batch()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        pool, self._pool, self._prefetcher = self._pool, None, None
        if pool is not None:
            pool.close()

    def _next_batch(self) -> Any:
        epochs = self._epochs
        is_first = self.progress is None
        progress = self.progress = self.progress or epochs.begin()
        pool = self._pool = self._pool or epochs.take_pool()
        if epochs.source.fetcher.is_timed:
            self._stopwatch.start(pool)
        prefetcher = self._prefetcher = self._prefetcher or epochs.source.open(progress, pool, epochs.workers)
        fetched = prefetcher.next(epochs.workers)
        if fetched is None:
            self._finish(progress, pool)
            if is_first and progress.position and not progress.may_be_empty:
                # The state was taken at a stream's last batch, or drop_last leaves the new ranks none.
                self.progress, self._finished = None, False
                return self._next_batch()
            raise StopIteration
        batch = to_tensor_batch(fetched.layout, iter(device_at(epochs.place).upload_batch(fetched.arrays)))
        if isinstance(prefetcher, MapPrefetcher):
            progress.checksum = prefetcher.take_checksum()
            if (tuning := epochs.tuning) is not None:
                epochs.workers = tuning.after(fetched, prefetcher.worker_count, pool, self._stopwatch)
        elif isinstance(prefetcher, ShardedPrefetcher):
            progress.stream = prefetcher.take_position()
        if prefetcher.ended:
            self._finish(progress, pool)
        else:
            progress.position += 1
        return batch

    def _finish(self, progress: EpochProgress, pool: Pool) -> None:
        self._epochs.finish(progress, pool)
        self._pool = self._prefetcher = None
        self._finished = True
