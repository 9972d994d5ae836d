"""DataLoader yields the same batches for any worker count, and can save and restore its position."""

import math
import numbers
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

from trainref import autotune, rng
from trainref.arguments import check_type, flag, integer
from trainref.device import Place, device_at
from trainref.io.channel import MAX_IN_FLIGHT
from trainref.io.dataset import IterableDataset
from trainref.io.epochs import EpochIterator, Epochs
from trainref.io.fetch import Collate, MapFetcher, RowFetcher, StreamFetcher
from trainref.io.pool import WorkerOptions
from trainref.io.progress import EpochProgress, check_config, from_state, to_state
from trainref.io.rank_change import batches_left, is_from_other_ranks, resharded
from trainref.io.sampler import BatchSampler, is_builtin_sampler
from trainref.io.sharded_stream import ShardedStream
from trainref.io.source import MapSource, ShardedSource, Source, StreamSource, platform_has_workers
from trainref.io.tuning import Tuning


class DataLoader:
    """Yields a dataset's batches as tensors, one epoch for each `iter`.

    Creating a loader draws one seed from trainref's generator. That seed decides every shuffle and every
    random draw in the dataset, whether from a global generator or from one that the dataset holds. Iterating
    leaves all those generators unchanged.
    """

    def __init__(
        self,
        dataset: Any,
        feed_list: None = None,
        places: Place | str | None = None,
        return_list: bool = True,
        batch_sampler: Iterable[Iterable[Any]] | None = None,
        batch_size: int | None = 1,
        shuffle: bool = False,
        drop_last: bool = False,
        collate_fn: Collate | None = None,
        num_workers: int = 0,
        *,
        prefetch_factor: int = 2,
        use_shared_memory: bool = True,
        timeout: float = 0,
        worker_init_fn: Callable[[int], object] | None = None,
        persistent_workers: bool = False,
    ) -> None:
        if feed_list is not None or not return_list:
            raise ValueError("feed_list and return_list=False are for Paddle's static graphs; leave them out")
        device_at(places)
        for name, function in (("collate_fn", collate_fn), ("worker_init_fn", worker_init_fn)):
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be callable, found {function!r}")
        if not isinstance(timeout, numbers.Real) or not 0 <= timeout < math.inf:
            raise ValueError(f"timeout must be 0 or more seconds, found {timeout!r}")
        if batch_size is not None:
            batch_size = integer("batch_size", batch_size)
        shuffle, drop_last = flag("shuffle", shuffle), flag("drop_last", drop_last)
        if drop_last and batch_size is None:
            raise ValueError("drop_last needs a batch_size, found None")
        options = WorkerOptions(
            integer("prefetch_factor", prefetch_factor, high=MAX_IN_FLIGHT),
            flag("use_shared_memory", use_shared_memory),
            timeout,
            worker_init_fn,
            flag("persistent_workers", persistent_workers),
        )

        source: Source
        if isinstance(dataset, IterableDataset):
            if shuffle or batch_sampler is not None:
                raise ValueError("a stream sets its own order: leave out shuffle and batch_sampler")
            source = _stream_source(dataset, collate_fn, batch_size, drop_last)
        else:
            sampler = _choose_sampler(dataset, batch_sampler, batch_size, shuffle, drop_last)
            batched = batch_sampler is not None or batch_size is not None
            source = MapSource(MapFetcher(dataset, collate_fn, batched), sampler)

        self._dataset: Any = dataset
        self._batch_size: int | None = batch_size if batch_sampler is None else None
        self._has_workers: bool = platform_has_workers()
        tunes = autotune.setting("dataloader", "enable") and isinstance(source, MapSource)
        workers = self._usable_workers(num_workers, tunes)
        self._epochs: Epochs = Epochs(source, options, workers, rng.next_key(), places)
        if tunes and self._has_workers:
            self._epochs.tuning = Tuning(source, options, workers)

    @property
    def dataset(self) -> Any:
        return self._dataset

    @property
    def batch_size(self) -> int | None:
        """None when samples are not batched, or a `batch_sampler` was given."""
        return self._batch_size

    @property
    def batch_sampler(self) -> Any:
        """The iterable of index lists, or None for a stream."""
        source = self._epochs.source
        return source.sampler if isinstance(source, MapSource) else None

    @property
    def num_workers(self) -> int:
        """The count asked for, or the tuner's current choice."""
        return self._epochs.workers

    def __len__(self) -> int:
        if self.batch_sampler is None:
            raise TypeError("a loader over a stream has no length")
        return len(self.batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        return EpochIterator(self._epochs)

    def __call__(self) -> Iterator[Any]:
        return iter(self)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that was yielded, as plain values."""
        source, progress = self._epochs.source, self._epochs.progress
        if not progress.position and not progress.opened:
            progress = source.at_epoch_start(progress)
        return to_state(progress, source.config())

    def check_state_dict(self, state: Mapping[str, Any]) -> None:
        """Raise what `set_state_dict` would raise, and change nothing."""
        self._checked_progress(state)

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next batch the one that followed when `state` was taken.

        On another number of ranks, the rows that no rank had read are shared among the new ones.
        """
        self._epochs.restore(self._checked_progress(state))

    def close(self) -> None:
        """Stop all workers. The loader keeps its position, and starts new ones if it is read again."""
        self._epochs.close()

    def _batches_in(self, progress: EpochProgress) -> int | None:
        """Return the epoch's length, which differs from `len()` if the number of ranks changed during it."""
        if progress.earlier is None:
            return self._epochs.source.batch_count()
        return progress.earlier.batches + batches_left(self.batch_sampler, progress.earlier)

    def _checked_progress(self, state: Mapping[str, Any]) -> EpochProgress:
        progress, config = from_state(state), self._epochs.source.config()
        if "sharded" in (state.get("dataset_kind"), config["dataset_kind"]):
            check_config(state, config, ["dataset_kind"])
            check_config(state, config)
        elif is_from_other_ranks(state, config):
            progress = resharded(progress, state, config, self.batch_sampler)
        else:
            check_config(state, config)
        if progress.earlier is not None and not is_builtin_sampler(self.batch_sampler):
            raise ValueError("this batch_sampler cannot finish the saved epoch, which began on other ranks")
        batches = self._batches_in(progress)
        if batches is not None and progress.position > batches:
            raise ValueError(f"the state is at batch {progress.position}, but an epoch has {batches}")
        if progress.shards > 1 and not (self._has_workers and getattr(self.dataset, "shards_itself", False)):
            raise ValueError(f"the state is from a stream in {progress.shards} shards, but here it has 1")
        return progress

    def _usable_workers(self, asked: int, tunes: bool) -> int:
        workers = integer("num_workers", asked, low=0)
        if not workers and not tunes:
            return 0
        if not self._has_workers:
            warnings.warn("DataLoader has no workers on macOS and Windows; num_workers is 0", stacklevel=3)
            return 0
        return workers


def _stream_source(
    stream: Any, collate_fn: Collate | None, batch_size: int | None, drop_last: bool
) -> Source:
    if not isinstance(stream, ShardedStream):
        return StreamSource(StreamFetcher(stream, collate_fn, batch_size, drop_last), batch_size, drop_last)
    if type(stream).__iter__ is not ShardedStream.__iter__:
        raise TypeError("a DataLoader never calls a ShardedStream's __iter__: pass `read` or `transform`")
    return ShardedSource(RowFetcher(stream, collate_fn, batch_size is not None), batch_size, drop_last)


def _choose_sampler(
    dataset: Any, batch_sampler: object, batch_size: int | None, shuffle: bool, drop_last: bool
) -> object:
    if not hasattr(dataset, "__getitem__") or (batch_sampler is None and not isinstance(dataset, Sized)):
        raise TypeError(
            f"dataset must have __getitem__ and __len__, or be an IterableDataset; found {type(dataset)}"
        )
    if batch_sampler is None:
        return BatchSampler(dataset, shuffle=shuffle, batch_size=batch_size or 1, drop_last=drop_last)
    check_type("batch_sampler", batch_sampler, Iterable, "an iterable of index lists")
    if batch_size not in (1, None) or shuffle or drop_last:
        raise ValueError("batch_sampler makes the batches: leave out batch_size, shuffle and drop_last")
    return batch_sampler
