"""Samplers, which divide an epoch into lists of indices."""

from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from itertools import compress, islice
from typing import Any

import numpy as np

from trainref import rng
from trainref.arguments import check_type, flag, integer
from trainref.distributed import get_rank, get_world_size
from trainref.io.dataset import IterableDataset
from trainref.io.partition import Rows, batches_in, distributed_order, local_order, rows_of_rank


class BatchSampler:
    """Batches of the indices of `dataset`, or of those that `sampler` yields.

    Each shuffled pass has a new order, which follows `trainref.seed`.
    """

    def __init__(
        self,
        dataset: Sized | None = None,
        sampler: Iterable[int] | None = None,
        shuffle: bool = False,
        batch_size: int = 1,
        drop_last: bool = False,
    ) -> None:
        if (dataset is None) == (sampler is None):
            found = "neither" if dataset is None else "both"
            raise ValueError(f"give exactly one of dataset and sampler, found {found}")
        if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized | None):
            raise TypeError(f"dataset must be map-style and have a length, found {type(dataset).__name__}")
        check_type("sampler", sampler, Iterable | None, "an iterable of indices")
        self.shuffle = flag("shuffle", shuffle)
        if self.shuffle and sampler is not None:
            raise ValueError("shuffle must be False when a sampler sets the order")
        self.dataset: Any = dataset
        self.sampler: Any = sampler
        self.batch_size = integer("batch_size", batch_size)
        self.drop_last = flag("drop_last", drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        if self.sampler is not None:
            return self._batched(iter(self.sampler))
        return self._batches_of(local_order(len(self.dataset), rng.next_key() if self.shuffle else None))

    def __len__(self) -> int:
        return batches_in(self._index_count(), 1, self.batch_size, self.drop_last)

    def _index_count(self) -> int:
        return len(self.dataset if self.sampler is None else self.sampler)

    def _batches_of(self, order: Rows) -> Iterator[list[int]]:
        stop = len(order) - self.batch_size + 1 if self.drop_last else len(order)
        for start in range(0, stop, self.batch_size):
            yield order[start : start + self.batch_size].tolist()

    def _batched(self, indices: Iterator[int]) -> Iterator[list[int]]:
        while batch := list(islice(indices, self.batch_size)):
            if len(batch) == self.batch_size or not self.drop_last:
                yield batch


class DistributedBatchSampler(BatchSampler):
    """One rank's share of each epoch, index for index as in Paddle.

    The first indices are repeated until all ranks get the same count. A shuffled order depends on
    `epoch` alone, so that ranks agree whatever their seeds, and each shuffled pass adds 1 to it.
    """

    def __init__(
        self,
        dataset: Sized,
        batch_size: int,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = False,
        drop_last: bool = False,
    ) -> None:
        super().__init__(dataset, shuffle=shuffle, batch_size=batch_size, drop_last=drop_last)
        replicas = get_world_size() if num_replicas is None else num_replicas
        self.nranks = integer("num_replicas", replicas)
        self.local_rank = integer("rank", get_rank() if rank is None else rank, 0, self.nranks - 1)
        self.epoch = 0
        self._padding_only: set[int] | None = None

    @contextmanager
    def _without_padding(self) -> Iterator[set[int]]:
        """Leave out the repeated rows during the block.

        Ranks must stay in step, so a batch that has only repeated rows is kept, and its number is added to
        the set.
        """
        self._padding_only = set()
        try:
            yield self._padding_only
        finally:
            self._padding_only = None

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass."""
        self.epoch = integer("epoch", epoch, low=0, high=2**32 - 1)

    def __iter__(self) -> Iterator[list[int]]:
        order = distributed_order(len(self.dataset), self.nranks, self.epoch if self.shuffle else None)
        self.epoch += self.shuffle
        if self._padding_only is None or len(order) == len(self.dataset):
            return self._share(order)
        is_first = np.zeros(len(order), bool)
        is_first[np.unique(order, return_index=True)[1]] = True
        self._padding_only.update(index for index, kept in enumerate(self._share(is_first)) if not any(kept))
        batches = zip(self._share(order), self._share(is_first), strict=True)
        return (list(compress(batch, kept)) or batch for batch, kept in batches)

    def _share(self, order: Rows) -> Iterator[list[int]]:
        return self._batches_of(rows_of_rank(order, self.local_rank, self.nranks, self.batch_size))

    def _index_count(self) -> int:
        return (len(self.dataset) + self.nranks - 1) // self.nranks


def is_builtin_sampler(sampler: Any) -> bool:
    """Whether the order is one that partition.py can compute."""
    ours = BatchSampler.__iter__, DistributedBatchSampler.__iter__
    return getattr(type(sampler), "__iter__", None) in ours and sampler.sampler is None
