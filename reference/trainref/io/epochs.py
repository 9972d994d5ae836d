"""A loader's run, epoch after epoch: who is reading, how far they are, and with how many workers."""

import time
import weakref
from typing import Any

from trainref.device import Place, device_at
from trainref.io.collate import to_tensor_batch
from trainref.io.feed import IndexFeed, StreamFeed
from trainref.io.pool import Pool, WorkerOptions
from trainref.io.progress import Progress
from trainref.io.reader import Reading
from trainref.io.references import Opaque
from trainref.io.source import IndexSource, StreamSource
from trainref.io.tuner import Timing, Tuner


class Epochs(Opaque):
    """`progress` is that of the epoch begun last. Iterators are held weakly: a break ends their workers."""

    def __init__(
        self,
        source: IndexSource | StreamSource,
        options: WorkerOptions,
        workers: int,
        key: int,
        place: Place | str | None,
    ) -> None:
        self.source = source
        self.options = options
        self.workers = workers
        self.place = place
        self.tuner: Tuner | None = None
        self.progress = Progress(key)
        self.iterators: weakref.WeakSet[EpochIterator] = weakref.WeakSet()
        self._kept_pool: Pool | None = None

    def begin(self) -> Progress:
        if self.progress.opened:  # and left unfinished
            self.progress = self.progress.following_epoch()
        return self.progress

    def finish(self, progress: Progress, pool: Pool) -> None:
        if self.progress is progress:
            self.progress = progress.following_epoch()
        if self.options.persistent and self.workers and self._kept_pool is None:
            self._kept_pool = pool
        else:
            pool.close()

    def take_pool(self) -> Pool:
        pool, self._kept_pool = self._kept_pool, None
        return pool or Pool(self.source.reader, self.options)

    def restore(self, progress: Progress) -> None:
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
    """One epoch's batches. After `close` or an error, `next` goes on from the last batch handed out."""

    def __init__(self, epochs: Epochs) -> None:
        self.progress: Progress | None = None  # an epoch is begun by the first `next`
        self._epochs = epochs
        self._pool: Pool | None = None
        self._feed: IndexFeed | StreamFeed | None = None
        self._finished = False
        self._handed_out_at: float | None = None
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
        pool, self._pool, self._feed = self._pool, None, None
        if pool is not None:
            pool.close()

    def _next_batch(self) -> Any:
        epochs = self._epochs
        asked_at = time.perf_counter()
        is_first = self.progress is None
        progress = self.progress = self.progress or epochs.begin()
        pool = self._pool = self._pool or epochs.take_pool()
        forking_before = pool.forking_seconds
        feed = self._feed = self._feed or epochs.source.open(progress, pool, epochs.workers)
        reading = feed.next(epochs.workers)
        if reading is None:
            self._finish(progress, pool)
            if is_first and progress.position and not progress.may_be_empty:
                # The state was taken at a stream's last batch, or drop_last leaves the new ranks none.
                self.progress, self._finished = None, False
                return self._next_batch()
            raise StopIteration
        batch = to_tensor_batch(reading.batch, device_at(epochs.place))
        if isinstance(feed, IndexFeed):
            progress.checksum = feed.take_checksum()
            self._tune(reading, feed.served_by, pool, asked_at, pool.forking_seconds - forking_before)
        if feed.ended:
            self._finish(progress, pool)
        else:
            progress.position += 1
        return batch

    def _finish(self, progress: Progress, pool: Pool) -> None:
        self._epochs.finish(progress, pool)
        self._pool = self._feed = None
        self._finished = True

    def _tune(self, reading: Reading, served_by: int, pool: Pool, asked_at: float, forking: float) -> None:
        epochs, tuner = self._epochs, self._epochs.tuner
        if tuner is None or tuner.done:
            return
        waited = time.perf_counter() - asked_at - forking
        batches = epochs.source.batch_count()
        if batches and pool.forks and not epochs.options.persistent:
            # Every epoch pays to start the workers, and about as much to end them.
            waited += 2 * served_by * (pool.forking_seconds / pool.forks) / batches
        consumed = 0.0 if self._handed_out_at is None else asked_at - self._handed_out_at
        tuner.record(Timing(served_by, waited, consumed, reading.seconds, reading.idle_seconds))
        epochs.workers = tuner.workers
        self._handed_out_at = time.perf_counter()
