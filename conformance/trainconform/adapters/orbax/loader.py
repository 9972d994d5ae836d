"""Grain's Dataset API, with mp_prefetch for worker processes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import grain

from trainconform.backend import LoaderPart, LoaderPlan, Rows


@dataclass
class _Epochs:
    """Grain repeats a dataset, and one iterator serves all epochs."""

    iterator: Any
    """Yields pairs of `is_last` in its epoch, and the batch."""


class Loader(LoaderPart):
    supports = ("workers", "shuffle", "drop_last")

    def build(self, dataset: Rows, plan: LoaderPlan) -> _Epochs:
        samples = grain.MapDataset.source(dataset).seed(plan.seed)
        samples = samples.shuffle() if plan.shuffle else samples
        batches = samples.batch(plan.batch_size, drop_remainder=plan.drop_last)
        count = len(batches)
        marked = batches.repeat().map_with_index(lambda index, batch: ((index + 1) % count == 0, batch))
        workers = grain.MultiprocessingOptions(num_workers=plan.workers)
        return _Epochs(iter(marked.to_iter_dataset().mp_prefetch(workers)))

    def epoch(self, loader: _Epochs, number: int) -> Iterator[Any]:
        for is_last, batch in loader.iterator:
            yield batch
            if is_last:
                return

    def get_state(self, loader: _Epochs) -> Any:
        return loader.iterator.get_state()

    def set_state(self, loader: _Epochs, state: Any) -> None:
        loader.iterator.set_state(state)
