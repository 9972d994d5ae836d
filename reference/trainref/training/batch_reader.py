"""Reads any iterable epoch after epoch, and restores its position after a restart.

A batch is read only when a step is about to use it, so between steps the loader's own state is the
reader's state. A loader with a length ends its epoch with its last batch. Without one, the end shows only
when the next batch is asked for.
"""

import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from trainref.distributed.environment import current_group
from trainref.generators.search import GeneratorFinder
from trainref.io import DataLoader, ShardedStream
from trainref.io.progress import difference
from trainref.training.random_state import get_random_state, restoring_random_state, set_random_state

_NOTHING: Any = object()


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, ValueError, NotImplementedError):  # Loaders of streams raise any of these.
        return None


def has_state(obj: object) -> bool:
    return hasattr(obj, "state_dict") and hasattr(obj, "set_state_dict")


def stop_workers(loader: object) -> None:
    if isinstance(loader, DataLoader):
        loader.close()  # It keeps its position, and can be read again.


def check_iterable(loader: object) -> None:
    if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
        raise TypeError(f"dataloader must be iterable, found {type(loader).__name__}")


def _check_ranks_agree(loader: object) -> None:
    """Ranks that share a stream must all put it in the same order, and cut it into the same batches."""
    if not isinstance(loader, DataLoader) or not isinstance(stream := loader.dataset, ShardedStream):
        return
    group, operation = current_group(), "the start of an epoch"
    if stream.nranks == group.size > 1:
        own = stream._settings() | {"batch_size": loader.batch_size}
        first = group.broadcast_object(operation, own)
        found = [
            difference(name, first[name], value, "on rank 0", f"on rank {group.rank}")
            for name, value in own.items()
            if first[name] != value
        ]
        for text in filter(None, group.all_gather_object(operation, "; ".join(found))):
            raise ValueError(
                f"all ranks need the same ShardedStream, which divides the rows among them: {text}. "
                "If each rank has shards of its own, pass num_replicas=1"
            )


class BatchReader:
    def __init__(self, loader: Any) -> None:
        check_iterable(loader)
        self.loader = loader
        self._has_state = has_state(loader)
        self._is_fixed = isinstance(loader, Sequence | np.ndarray)
        self._iterator: Iterator[Any] | None = None
        self._length: int | None = None
        self._position = 0  # batches taken in this epoch
        self._next_batch = _NOTHING
        self._random_at_start: dict[str, Any] | None = None
        self._finder = GeneratorFinder({} if self._has_state or self._is_fixed else {"dataloader": loader})
        self._generators_at_start: dict[str, str] | None = None

    def has_next(self) -> bool:
        """Make the next batch ready for `take`. False means that the epoch has run out instead."""
        if self._next_batch is not _NOTHING:
            return True
        self._next_batch = next(self._start_epoch() if self._iterator is None else self._iterator, _NOTHING)
        if self._next_batch is not _NOTHING:
            return True
        was_empty = self._position == 0
        self._end_epoch()
        if was_empty:
            raise ValueError(self._why_empty())
        return False

    def take(self) -> tuple[Any, bool]:
        """Return the batch that `has_next` prepared, and whether it is known to be the epoch's last."""
        batch, self._next_batch = self._next_batch, _NOTHING
        self._position += 1
        if self._position != self._length:
            return batch, False
        # Run the iterator to its end now, so that a loader that counts its epochs has counted this one.
        if self._iterator is not None and next(self._iterator, _NOTHING) is not _NOTHING:
            raise ValueError(f"the dataloader's len() is {self._length}, but it gave more batches than that")
        self._end_epoch()
        return batch, True

    def state_dict(self) -> dict[str, Any]:
        generators = self._finder.dump() if self._generators_at_start is None else self._generators_at_start
        return {
            "position": self._position,
            "state": self.loader.state_dict() if self._has_state else None,
            "random_at_start": self._random_at_start,
            **({"generators": generators} if generators else {}),
        }

    def check_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._has_state and state["state"] is not None and hasattr(self.loader, "check_state_dict"):
            self.loader.check_state_dict(state["state"])
            if isinstance(self.loader, DataLoader):
                return  # It has checked the position, against an epoch that may differ from its len().
        length = length_of(self.loader)
        if length and state["position"] >= length:
            raise ValueError(
                f"the state is {state['position']} batches into an epoch, but the dataloader has {length}"
            )

    def set_state_dict(self, state: Mapping[str, Any], epoch: int) -> None:
        self._end_epoch()
        if self._has_state and state["state"] is not None:
            self.loader.set_state_dict(state["state"])
            self._position = state["position"]
            if isinstance(self.loader, DataLoader):
                self.loader._epochs.progress.may_be_empty = True  # Its end still has to be counted.
            return
        self._finder.load(state.get("generators"))
        drew_random_numbers = self.fast_forward(state["position"], state["random_at_start"])
        replayed_from_its_start = isinstance(self.loader, Iterator) and epoch == 0
        is_exact = self._is_fixed or (replayed_from_its_start and not drew_random_numbers)
        if not is_exact and (epoch or self._position):
            warnings.warn(
                f"the dataloader ({type(self.loader).__name__}) has no saved state and cannot be resumed for "
                f"certain. It was started again and fast-forwarded by {self._position} batches, which may "
                "change the order of the data. Give it state_dict and set_state_dict, or use a DataLoader.",
                stacklevel=3,
            )

    def fast_forward(self, batches: int, random_at_start: dict[str, Any] | None = None) -> bool:
        """Start an epoch and drop its first batches. Return whether that drew from a global generator."""
        self._end_epoch()
        if batches == 0:
            return False
        with restoring_random_state() as random_now:
            random_at_start = random_at_start or random_now
            set_random_state(random_at_start)  # A loader that shuffles as it starts gets its order back.
            dropped = sum(1 for _ in itertools.islice(self._start_epoch(), batches))
            drew_random_numbers = get_random_state() != random_at_start
        if dropped < batches:
            raise ValueError(f"the state is {batches} batches into an epoch, but the loader gave {dropped}")
        self._position = batches
        return drew_random_numbers

    def _start_epoch(self) -> Iterator[Any]:
        if not self._has_state and not self._is_fixed:
            self._random_at_start, self._generators_at_start = get_random_state(), self._finder.dump()
        _check_ranks_agree(self.loader)
        self._length = self._length_of_this_epoch()
        iterator: Iterator[Any] = iter(self.loader)
        self._iterator = iterator
        return iterator

    def _length_of_this_epoch(self) -> int | None:
        loader = self.loader
        if self._position and isinstance(loader, DataLoader) and loader._epochs.progress.earlier is not None:
            return loader._batches_in(loader._epochs.progress)
        return length_of(loader)

    def _end_epoch(self) -> None:
        self._iterator = None
        self._position = 0
        self._next_batch = _NOTHING
        self._random_at_start = self._generators_at_start = None

    def _why_empty(self) -> str:
        if isinstance(self.loader, Iterator):
            return (
                f"the dataloader, a {type(self.loader).__name__}, is empty or used up. An iterator lasts for "
                "one epoch: for more, pass a list, a DataLoader or another object that can be iterated again."
            )
        return "the dataloader is empty: an epoch gave no batch"
