"""Fetches one batch of host arrays from a dataset. The same code runs with and without workers."""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from trainref.generators.search import GeneratorFinder
from trainref.generators.seeding import derive_key, seeded
from trainref.io.collate import default_collate, take_arrays, to_host_batch
from trainref.io.dataset import TensorDataset
from trainref.io.packing import decode_array, encode_array
from trainref.io.stream_generators import StreamGenerators, StreamPass

Collate = Callable[[Any], Any]


class Fetched(NamedTuple):
    layout: Any  # see `take_arrays`
    arrays: list[Any]
    seconds: float = 0.0
    idle_seconds: float = 0.0
    first_used: Sequence[tuple[str, int]] = ()  # see StreamGenerators

    def encoded(self) -> tuple[Any, ...]:
        """Return what a worker sends. It has no instance of a class, since those are slow to pickle."""
        return self.layout, list(map(encode_array, self.arrays)), *self[2:]


def decode_fetched(encoded: tuple[Any, ...]) -> Fetched:
    return Fetched(encoded[0], list(map(decode_array, encoded[1])), *encoded[2:])


def _split(batch: Any) -> Fetched:
    arrays: list[Any] = []
    return Fetched(take_arrays(batch, arrays), arrays)


class Fetcher:
    """If `batched` is False, a batch is one sample, and `collate_fn` gets that sample alone."""

    def __init__(self, dataset: Any, collate_fn: Collate | None, batched: bool) -> None:
        self.dataset = dataset
        self._collate_fn = collate_fn
        self._batched = batched
        self.is_timed = False  # only the tuner needs the times
        self.generators = GeneratorFinder(self._callees(), to_seed=True)

    def _callees(self) -> dict[str, object]:
        """The user's objects that a fetch calls, and whose generators it seeds."""
        return {"dataset": self.dataset, "collate_fn": self._collate_fn}

    def _collate(self, samples: list[Any], in_worker: bool) -> Any:
        if self._collate_fn is None and self._batched:
            # Stacking is what reads a memory-mapped sample from the disk, so a timing must include it.
            return default_collate(samples, to_send=in_worker and not self.is_timed)
        batch = samples if self._batched else samples[0]
        if self._collate_fn is not None:
            try:
                batch = self._collate_fn(batch)
            except StopIteration as error:
                raise RuntimeError("collate_fn raised StopIteration") from error
        return to_host_batch(batch, copy=not in_worker)


class MapFetcher(Fetcher):
    def fetch(self, task: tuple[int, list[Any]], in_worker: bool = True) -> Fetched:
        if not self.is_timed:
            return _split(self._batch(task, in_worker))
        started, cpu_started = time.perf_counter(), time.thread_time()
        layout, arrays, *_ = _split(self._batch(task, in_worker))
        seconds = time.perf_counter() - started
        return Fetched(layout, arrays, seconds, seconds - (time.thread_time() - cpu_started))

    def _batch(self, task: tuple[int, list[Any]], in_worker: bool) -> Any:
        key, indices = task
        if type(self.dataset) is TensorDataset and self._collate_fn is None and self._batched:
            return self.dataset._gather(indices)
        generators = self.generators
        made: set[str] = set()
        while True:
            with generators.detecting_draws(), seeded(key, generators.found, restore=not in_worker):
                batch = self._collate(self._samples(indices), in_worker)
            if not (new := generators.poll_new()):
                return batch
            # The dataset drew from a new, unseeded generator, so fetch again. Other draws may then create
            # more.
            generators.recreated |= new & made
            if new <= made:
                return batch
            made |= new

    def _samples(self, indices: list[Any]) -> list[Any]:
        samples, dataset = [], self.dataset
        for index in indices:
            try:
                samples.append(dataset[index])
            except StopIteration as error:
                # A StopIteration would look like the end of the epoch.
                raise RuntimeError(f"the dataset raised StopIteration at index {index}") from error
        return samples


class RowFetcher(MapFetcher):
    """For a ShardedStream. A task has the rows themselves in place of indices."""

    def _callees(self) -> dict[str, object]:
        return {"transform": self.dataset.transform, "collate_fn": self._collate_fn}

    def _samples(self, indices: list[Any]) -> list[Any]:
        return [self.dataset._sample(row) for row in indices]


class StreamFetcher(Fetcher):
    _generators: StreamGenerators  # of the pass under way

    def __init__(self, dataset: Any, collate_fn: Collate | None, size: int | None, drop_last: bool) -> None:
        super().__init__(dataset, collate_fn, batched=size is not None)
        self._size = size or 1
        self._min_size = self._size if drop_last else 1
        self._items: Iterator[Any] = iter(())

    def fetch(self, task: tuple[StreamPass, int], in_worker: bool = True) -> Fetched | None:
        """Return batch `number` of a pass, or None past its end. They come in order; 0 starts a pass."""
        this_pass, number = task
        fetched = self._fetch_next(this_pass, number, in_worker)
        lazy = self._generators.poll_lazy()
        # A single shard's first epoch cannot repeat earlier draws, and its source may not be restartable.
        if lazy and number == 0 and (this_pass.epoch or this_pass.shards > 1):
            fetched = self._fetch_next(this_pass, number, in_worker)
            self._generators.poll_lazy()
        elif lazy and number and (this_pass.epoch or in_worker):
            raise ValueError(
                f"the stream's generator {min(lazy)} appeared after its first batch, too late to seed it, so "
                "its draws would repeat. Create it in __init__, and keep it in an attribute"
            )
        return fetched

    def _fetch_next(self, this_pass: StreamPass, number: int, in_worker: bool) -> Fetched | None:
        if number == 0:
            self._generators = StreamGenerators(self.generators, this_pass)
        with (
            self.generators.detecting_draws(),
            seeded(derive_key(this_pass.key, number), restore=not in_worker),
            self._generators.drawing(),
        ):
            if number == 0:
                self._items = iter(self.dataset)
            samples = list(islice(self._items, self._size))
            if len(samples) < self._size:
                self._items = iter(())  # some iterators start over once they have ended
            if len(samples) < self._min_size:
                return None
            batch = self._collate(samples, in_worker)
        return _split(batch)._replace(first_used=self._generators.first_used)
