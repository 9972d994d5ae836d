"""Reads one batch of host arrays from a dataset. The same code runs in a worker and without one."""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from trainref.io.collate import default_collate, to_host_batch
from trainref.io.dataset import TensorDataset
from trainref.io.draws import derive_key, keyed_draws
from trainref.io.search import HeldGenerators
from trainref.io.stream_generators import StreamGenerators, StreamPass
from trainref.io.worker_info import get_worker_info

Collate = Callable[[Any], Any]


class Reading(NamedTuple):
    batch: Any
    seconds: float = 0.0
    idle_seconds: float = 0.0
    first_used: Sequence[tuple[str, int]] = ()  # see StreamGenerators


class Reader:
    """With `batched` off, a batch is one sample, and `collate_fn` gets it alone."""

    def __init__(self, dataset: Any, collate_fn: Collate | None, batched: bool) -> None:
        self.dataset = dataset
        self._collate_fn = collate_fn
        self._batched = batched
        self.held = HeldGenerators({"dataset": dataset, "collate_fn": collate_fn}, to_seed=True)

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
            batch = self._keyed_batch(key, indices, in_worker)
            made: set[str] = set()
            # It drew from a generator that is new, and so was not keyed. Other draws may lead to more.
            while new := self.held.newly_made():
                self.held.remade |= new & made
                if new <= made:
                    break
                made |= new
                batch = self._keyed_batch(key, indices, in_worker)
        seconds = time.perf_counter() - started
        return Reading(batch, seconds, seconds - (time.thread_time() - cpu_started))

    def _keyed_batch(self, key: int, indices: list[Any], in_worker: bool) -> Any:
        with self.held.reading(), keyed_draws(key, restore=not in_worker, held=self.held.found):
            return self._collate(self._samples(indices))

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
    _generators: StreamGenerators  # of the pass under way

    def __init__(self, dataset: Any, collate_fn: Collate | None, size: int | None, drop_last: bool) -> None:
        super().__init__(dataset, collate_fn, batched=size is not None)
        self._size = size or 1
        self._least = self._size if drop_last else 1
        self._items: Iterator[Any] = iter(())

    def read(self, task: tuple[StreamPass, int], in_worker: bool = True) -> Reading | None:
        """Batch `number` of a pass, or None past its end. Numbers come in order, and 0 starts a pass."""
        this_pass, number = task
        reading = self._next_reading(this_pass, number, in_worker)
        lazy = self._generators.made_lazily()
        # A lone reader's first epoch has nothing to repeat, and may be of a source that cannot start again.
        if lazy and number == 0 and (this_pass.epoch or this_pass.shards > 1):
            reading = self._next_reading(this_pass, number, in_worker)
            self._generators.made_lazily()
        elif lazy and number and (this_pass.epoch or in_worker):
            raise ValueError(
                f"the stream's generator {min(lazy)} turned up after its first batch, too late to key its "
                "draws, which would repeat. Make it in __init__, and keep it in an attribute"
            )
        return reading

    def _next_reading(self, this_pass: StreamPass, number: int, in_worker: bool) -> Reading | None:
        if number == 0:
            self._generators = StreamGenerators(self.held, this_pass)
        with (
            self.held.reading(),
            keyed_draws(derive_key(this_pass.key, number), restore=not in_worker),
            self._generators.drawing(),
        ):
            if number == 0:
                self._items = iter(self.dataset)
            samples = list(islice(self._items, self._size))
            if len(samples) < self._size:
                self._items = iter(())  # some iterators start over once they have ended
            if len(samples) < self._least:
                return None
            batch = self._collate(samples)
        return Reading(batch, first_used=self._generators.first_used)
