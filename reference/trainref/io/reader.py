"""Reads one batch of host arrays from a dataset. The same code runs in a worker and without one."""

import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from trainref.io.collate import default_collate, to_host_batch
from trainref.io.dataset import TensorDataset
from trainref.io.draws import derive_key, keyed_draws
from trainref.io.worker_info import get_worker_info

Collate = Callable[[Any], Any]


class Reading(NamedTuple):
    batch: Any
    seconds: float = 0.0
    idle_seconds: float = 0.0


class Reader:
    """With `batched` off, a batch is one sample, and `collate_fn` gets it alone."""

    def __init__(self, dataset: Any, collate_fn: Collate | None, batched: bool) -> None:
        self.dataset = dataset
        self._collate_fn = collate_fn
        self._batched = batched

    def _collate(self, samples: list[Any]) -> Any:
        if self._collate_fn is None and self._batched:
            return default_collate(samples)
        batch = samples if self._batched else samples[0]
        if self._collate_fn is not None:
            try:
                batch = self._collate_fn(batch)
            except StopIteration as error:
                raise RuntimeError("collate_fn raised StopIteration") from error
        return to_host_batch(batch, copy=get_worker_info() is None)


class IndexReader(Reader):
    def read(self, task: tuple[int, list[Any]], in_worker: bool = True) -> Reading:
        key, indices = task
        started, cpu_started = time.perf_counter(), time.thread_time()
        if type(self.dataset) is TensorDataset and self._collate_fn is None and self._batched:
            batch = self.dataset._gather(indices)
        else:
            with keyed_draws(key, restore=not in_worker):
                batch = self._collate(self._samples(indices))
        seconds = time.perf_counter() - started
        return Reading(batch, seconds, seconds - (time.thread_time() - cpu_started))

    def _samples(self, indices: list[Any]) -> list[Any]:
        samples, dataset = [], self.dataset
        for index in indices:
            try:
                samples.append(dataset[index])
            except StopIteration as error:
                # Passed on as it is, it would look like the epoch's end.
                raise RuntimeError(f"the dataset raised StopIteration at index {index}") from error
        return samples


class StreamReader(Reader):
    def __init__(self, dataset: Any, collate_fn: Collate | None, size: int | None, drop_last: bool) -> None:
        super().__init__(dataset, collate_fn, batched=size is not None)
        self._size = size or 1
        self._least = self._size if drop_last else 1
        self._items: Iterator[Any] = iter(())

    def read(self, task: tuple[int, int], in_worker: bool = True) -> Reading | None:
        """Batch `number` of a pass, or None past its end. Numbers come in order, and 0 starts a pass."""
        key, number = task
        with keyed_draws(derive_key(key, number), restore=not in_worker):
            if number == 0:
                self._items = iter(self.dataset)
            samples = list(islice(self._items, self._size))
            if len(samples) < self._size:
                self._items = iter(())  # some iterators start over once they have ended
            return Reading(self._collate(samples)) if len(samples) >= self._least else None
