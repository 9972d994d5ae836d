"""How an epoch's rows are divided among ranks, and which are left when the number of ranks changes.

Ranks take whole batches in turn from one order. After k batches on each rank, the rows that have been read
are therefore a prefix of that order, and the rest can be divided among any other number of ranks.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[Any]


def local_order(length: int, key: int | None) -> Rows:
    """BatchSampler's order, shuffled unless `key` is None."""
    order = np.arange(length)
    if key is not None:
        # Unlike Generator, RandomState promises the same shuffle in every NumPy release.
        np.random.RandomState(np.random.Philox(key)).shuffle(order)
    return order


def distributed_order(length: int, ranks: int, epoch: int | None) -> Rows:
    """DistributedBatchSampler's order for all ranks, shuffled unless `epoch` is None."""
    order = padded(np.arange(length), ranks)
    if epoch is not None:
        np.random.RandomState(epoch).shuffle(order)
    return order


def padded(rows: Rows, ranks: int) -> Rows:
    """Repeat the first rows until all ranks can get the same count."""
    return np.resize(rows, -(-len(rows) // ranks) * ranks)


def rows_of_rank(order: Rows, rank: int, ranks: int, batch_size: int) -> Rows:
    """Whole batches go to the ranks in turn, and the remainder is split evenly."""
    in_whole_batches = len(order) - len(order) % (ranks * batch_size)
    whole_batches = order[:in_whole_batches].reshape(-1, ranks, batch_size)[:, rank]
    return np.concatenate([whole_batches.ravel(), np.split(order[in_whole_batches:], ranks)[rank]])


def batches_in(rows: int, ranks: int, batch_size: int, drop_last: bool) -> int:
    """How many batches each rank gets."""
    whole, rest = divmod(-(-rows // ranks), batch_size)
    return whole + (rest > 0 and not drop_last)


class Stage(NamedTuple):
    """A part of an epoch that was read on one number of ranks."""

    num_replicas: int | None  # None for a BatchSampler
    batch_size: int
    batches: int  # on each rank


@dataclass(frozen=True)
class EarlierStages:
    """What was read of an epoch before its last change of ranks."""

    length: int
    seed: int | None  # of the first stage's shuffle
    stages: tuple[Stage, ...]

    @property
    def batches(self) -> int:
        return sum(stage.batches for stage in self.stages)

    @cached_property
    def unread(self) -> Rows:
        """The rows that no rank has read, each once, in the epoch's order."""
        first = self.stages[0].num_replicas
        if first is None:
            rows = local_order(self.length, self.seed)
        else:
            rows = distributed_order(self.length, first, self.seed)
        is_read = np.zeros(self.length, bool)
        for replicas, batch_size, batches in self.stages:
            is_read[padded(rows, replicas or 1)[: (replicas or 1) * batch_size * batches]] = True
            rows = rows[~is_read[rows]]
            rows = rows[np.sort(np.unique(rows, return_index=True)[1])]  # a shuffle scatters the padding
        return rows
