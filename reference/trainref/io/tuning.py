"""Connects a loader to its tuner: times the batches, and keeps the workers within their budget."""

import time

from trainref import autotune
from trainref.io import limits
from trainref.io.budget import WorkerBudget
from trainref.io.fetch import Fetched
from trainref.io.pool import Pool, WorkerOptions
from trainref.io.source import Source
from trainref.io.tuner import Timing, WorkerTuner


class Stopwatch:
    """Divides one iterator's time between the loader and the training loop."""

    def __init__(self) -> None:
        self.handed_out_at: float | None = None
        self._asked_at = self._forking_before = 0.0

    def start(self, pool: Pool) -> None:
        self._asked_at, self._forking_before = time.perf_counter(), pool.forking_seconds

    def waited(self, pool: Pool) -> float:
        return time.perf_counter() - self._asked_at - (pool.forking_seconds - self._forking_before)

    def consumed(self) -> float:
        return 0.0 if self.handed_out_at is None else self._asked_at - self.handed_out_at


class Tuning:
    def __init__(self, source: Source, options: WorkerOptions, workers: int) -> None:
        # worker_init_fn and timeout have no effect without a worker.
        needs_worker = workers > 0 and (options.worker_init_fn is not None or options.timeout > 0)
        self._source = source
        self._budget = WorkerBudget(options.prefetch_factor)
        self._tuner = WorkerTuner(
            workers,
            autotune.setting("dataloader", "tuning_steps"),
            limits.cores(),
            low=int(needs_worker),
            high=source.batch_count(),
            prefetch=options.prefetch_factor,
            affordable=self._budget.most_workers,
        )
        source.fetcher.is_timed = True

    def after(self, fetched: Fetched, worker_count: int, pool: Pool, stopwatch: Stopwatch) -> int:
        """Take in a batch that was requested from `worker_count` workers, and return the count to use."""
        tuner = self._tuner
        if not tuner.done:
            waited = stopwatch.waited(pool)
            batches = self._source.batch_count()
            if batches and pool.forks and not pool.options.persistent:
                # Every epoch pays to start the workers, and about as much to end them.
                waited += 2 * worker_count * (pool.forking_seconds / pool.forks) / batches
            self._note(fetched, pool)
            tuner.record(
                Timing(worker_count, waited, stopwatch.consumed(), fetched.seconds, fetched.idle_seconds)
            )
            self._source.fetcher.is_timed = not tuner.done
            stopwatch.handed_out_at = time.perf_counter()
        elif tuner.can_shed and self._budget.is_short_of_memory():
            self._note(fetched, pool)
            tuner.shed(self._budget.workers_to_keep())
        return tuner.workers

    def _note(self, fetched: Fetched, pool: Pool) -> None:
        self._budget.note(pool.pids, sum(array.nbytes for array in fetched.arrays))
