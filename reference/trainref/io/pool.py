"""A set of workers that can grow and shrink between batches without losing one."""

import time
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from trainref.generators.seeding import derive_key, seeded
from trainref.io.fetch import MapFetcher, StreamFetcher, decode_fetched
from trainref.io.worker import Worker
from trainref.io.worker_info import WorkerInfo, set_worker_info

_CHECK_SECONDS = 0.1


@dataclass(frozen=True)
class WorkerOptions:
    prefetch_factor: int
    use_shared_memory: bool
    timeout: float
    worker_init_fn: Callable[[int], object] | None
    persistent: bool


class Pool:
    """Runs `fetcher.fetch(task)` in workers, and returns the results in the order of the tasks.

    Workers end with `close`, when the pool is dropped, and at exit. A closed pool can be used again.
    """

    def __init__(self, fetcher: MapFetcher | StreamFetcher, options: WorkerOptions) -> None:
        self._job = _WorkerState(fetcher, options.worker_init_fn)
        self.options = options
        self._workers: list[Worker] = []
        self._awaited: deque[Worker] = deque()
        self._turn = 0
        self.forks = 0
        self.forking_seconds = 0.0
        self._finalizer: weakref.finalize[Any, Pool] | None = None

    @property
    def pids(self) -> list[int]:
        return [worker.pid for worker in self._workers]

    def free_worker(self, count: int) -> int | None:
        """Return the next of the first `count` workers if it can take a task. Stop idle extra ones."""
        while len(self._workers) > count and not self._workers[-1].unanswered:
            _stop_from(self._workers, len(self._workers) - 1)
        if count == 0:
            return None
        number = self._turn % count
        started = number < len(self._workers)
        if started and self._workers[number].unanswered >= self.options.prefetch_factor:
            return None
        return number

    def submit(self, task: object, number: int, count: int, seed: int) -> None:
        """Give a task to worker `number` of `count`."""
        while len(self._workers) <= number:
            self._start_worker()
        worker = self._workers[number]
        worker.send((task, count, seed, self._job.fetcher.is_timed))
        self._awaited.append(worker)
        self._turn = number + 1

    def take(self) -> Any:
        """Return the result of the oldest task. After an error the pool must be closed."""
        worker = self._awaited.popleft()
        timeout = self.options.timeout
        started = time.monotonic()
        while not worker.has_reply(_CHECK_SECONDS):
            for other in self._workers:
                other.check_alive()
            if timeout and time.monotonic() - started > timeout:
                raise TimeoutError(
                    f"DataLoader worker {worker.number} (pid {worker.pid}) gave no batch in {timeout} s"
                )
        encoded = worker.receive()
        return encoded and decode_fetched(encoded)

    def close(self) -> None:
        self._awaited.clear()
        self._turn = 0
        _stop_from(self._workers, 0)
        # Python swallows a Ctrl-C that lands in a finalizer, so have one only while it is needed.
        if self._finalizer is not None:
            self._finalizer.detach()
            self._finalizer = None

    def _start_worker(self) -> None:
        started = time.perf_counter()
        if self._finalizer is None:
            self._finalizer = weakref.finalize(self, _stop_from, self._workers, 0)
        worker = Worker(len(self._workers))
        self._workers.append(worker)
        serve = partial(self._job.serve, worker.number)
        worker.start(serve, self.options.prefetch_factor, self.options.use_shared_memory)
        self.forks += 1
        self.forking_seconds += time.perf_counter() - started


@dataclass
class _WorkerState:
    """The part that runs inside a worker. Each worker has its own copy."""

    fetcher: MapFetcher | StreamFetcher
    pending_init: Callable[[int], object] | None
    told: tuple[int, int] | None = None  # the count and the seed in `get_worker_info`

    def serve(self, number: int, message: tuple[Any, int, int, bool]) -> Any:
        task, count, seed, self.fetcher.is_timed = message
        if self.told != (count, seed):
            self.told = count, seed
            set_worker_info(WorkerInfo(number, count, self.fetcher.dataset, seed))
        if self.pending_init is not None:
            try:
                with seeded(derive_key(seed, number), restore=False):
                    self.pending_init(number)
            except StopIteration as error:
                raise RuntimeError("worker_init_fn raised StopIteration") from error
            self.pending_init = None
            self.fetcher.generators.poll_new()
        fetched = self.fetcher.fetch(task)
        return fetched and fetched.encoded()


def _stop_from(workers: list[Worker], first: int) -> None:
    for worker in workers[first:]:
        worker.kill()  # all at once, so that they wind down side by side
    while len(workers) > first:
        workers[-1].stop()
        workers.pop()
