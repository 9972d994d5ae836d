"""Grain's Dataset API, with mp_prefetch for worker processes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grain

from trainconform.backend import Array, LoaderPart, LoaderPlan, Rows
from trainconform.backend.part import AdapterError

# More than a clause reads. Without an end, each worker would prefetch a hundred epochs of a small dataset.
_EPOCHS = 6


@dataclass
class _Epochs:
    """Grain repeats a dataset, and one iterator serves all epochs."""

    iterator: Any
    """Yields pairs of `is_last` in its epoch, and the batch."""
    count: int | None


@dataclass
class _Stream:
    """A stream's length is unknown, so each epoch has a pipeline and an iterator of its own."""

    shards: Sequence[Array]
    plan: LoaderPlan
    iterator: Any = None
    state: Any = None
    """For the next iterator."""

    def start(self, epoch: int) -> Any:
        plan, seed = self.plan, self.plan.seed + epoch
        shards = grain.MapDataset.source(self.shards)
        shards = shards.shuffle(seed) if plan.shuffle else shards
        rows = grain.experimental.InterleaveIterDataset(shards.map(grain.MapDataset.source), cycle_length=2)
        if plan.shuffle:
            rows = grain.experimental.WindowShuffleIterDataset(rows, window_size=plan.buffer_size, seed=seed)
        workers = grain.MultiprocessingOptions(num_workers=plan.workers)
        iterator = iter(rows.batch(plan.batch_size).mp_prefetch(workers))
        if self.state is not None:
            iterator.set_state(self.state)
        self.iterator, self.state = iterator, None
        return iterator


class Loader(LoaderPart):
    supports = ("workers", "shuffle", "drop_last", "buffer_size", "saved_workers")
    forks_for_spawn = True

    def build(self, dataset: Rows, plan: LoaderPlan) -> _Epochs:
        samples = grain.MapDataset.source(dataset).seed(plan.seed)
        samples = samples.shuffle() if plan.shuffle else samples
        batches = samples.batch(plan.batch_size, drop_remainder=plan.drop_last)
        count = len(batches)
        epochs = _EPOCHS if count * _EPOCHS < grain.ReadOptions().prefetch_buffer_size else None
        repeated = batches.repeat(epochs)
        marked = repeated.map_with_index(lambda index, batch: ((index + 1) % count == 0, batch))
        workers = grain.MultiprocessingOptions(num_workers=plan.workers)
        return _Epochs(iter(marked.to_iter_dataset().mp_prefetch(workers)), epochs)

    def build_sharded(self, shards: Sequence[Array], folder: Path, plan: LoaderPlan) -> _Stream:
        return _Stream(shards, plan)

    def epoch(self, loader: _Epochs | _Stream, number: int) -> Iterator[Any]:
        if isinstance(loader, _Stream):
            yield from loader.start(number)
            loader.iterator = None
            return
        if loader.count is not None and number >= loader.count:
            raise AdapterError(f"the dataset is repeated for only {loader.count} epochs")
        for is_last, batch in loader.iterator:
            yield batch
            if is_last:
                return

    def get_state(self, loader: _Epochs | _Stream) -> Any:
        return None if loader.iterator is None else loader.iterator.get_state()

    def set_state(self, loader: _Epochs | _Stream, state: Any) -> None:
        if isinstance(loader, _Stream):
            loader.state = state
        else:
            loader.iterator.set_state(state)
