"""What a loader reads: a map-style dataset with its sampler, a stream, or a sharded stream."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from trainref.distributed import get_rank, get_world_size
from trainref.generators.search import GeneratorFinder
from trainref.io.fetch import MapFetcher, RowFetcher, StreamFetcher
from trainref.io.pool import Pool
from trainref.io.prefetch import MapPrefetcher, ShardedPrefetcher, StreamPrefetcher
from trainref.io.progress import EpochProgress
from trainref.io.sampler import BatchSampler, DistributedBatchSampler, is_builtin_sampler
from trainref.io.shuffle_buffer import batches_of_rank


def platform_has_workers() -> bool:
    """Workers are forked, which Windows cannot do and macOS's libraries do not survive."""
    return sys.platform not in ("darwin", "win32")


class MapSource:
    def __init__(self, fetcher: MapFetcher, sampler: Any) -> None:
        self.fetcher = fetcher
        self.sampler = sampler
        is_fixed = is_builtin_sampler(sampler) or isinstance(sampler, list | tuple)
        self._finder = GeneratorFinder({} if is_fixed else {"batch_sampler": sampler})

    def batch_count(self) -> int | None:
        """Return the number of batches, if it cannot change between epochs."""
        sampler: Any = self.sampler
        if isinstance(sampler, Sequence) or type(sampler) in (BatchSampler, DistributedBatchSampler):
            with contextlib.suppress(TypeError):
                return len(sampler)
        return None

    def config(self) -> dict[str, object]:
        """Return the settings that a saved position depends on."""

        def setting(name: str) -> object:
            value = getattr(self.sampler, name, None)
            return value if isinstance(value, int) else None

        length = None
        with contextlib.suppress(TypeError, NotImplementedError):
            length = len(self.fetcher.dataset)
        return {
            "dataset_kind": "map",
            "dataset_length": length,
            "batch_size": setting("batch_size"),
            "batch_count": self.batch_count(),
            "drop_last": setting("drop_last"),
            "shuffle": setting("shuffle"),
            "num_replicas": setting("nranks"),
        }

    def at_epoch_start(self, progress: EpochProgress) -> EpochProgress:
        """Add the sampler's current state, which decides the order of an epoch that starts now."""
        return replace(progress, sampler_epoch=self._sampler_epoch(), generators=self._finder.dump())

    def _sampler_epoch(self) -> int | None:
        epoch = getattr(self.sampler, "epoch", None)
        return epoch if isinstance(epoch, int) and hasattr(self.sampler, "set_epoch") else None

    def restore(self, progress: EpochProgress) -> None:
        self._finder.load(progress.generators)
        if progress.sampler_epoch is not None and self._sampler_epoch() is not None:
            self.sampler.set_epoch(progress.sampler_epoch)

    def open(self, progress: EpochProgress, pool: Pool, workers: int) -> MapPrefetcher:
        if progress.position and progress.opened and isinstance(self.sampler, Iterator):
            raise RuntimeError("cannot go on after close() or an error: batch_sampler can be read only once")
        if progress.position or progress.opened:
            self.restore(progress)
        progress.sampler_epoch, progress.generators = self._sampler_epoch(), self._finder.dump()
        self.fetcher.generators.update()
        progress.opened = True
        rank = getattr(self.sampler, "local_rank", get_rank())
        return MapPrefetcher(self.fetcher, self.sampler, pool, progress, rank)


class StreamSource:
    def __init__(self, fetcher: StreamFetcher, batch_size: int | None, drop_last: bool) -> None:
        self.fetcher = fetcher
        self._batch_size = batch_size
        self._drop_last = drop_last

    def batch_count(self) -> None:
        return None

    def config(self) -> dict[str, object]:
        return {"dataset_kind": "stream", "batch_size": self._batch_size, "drop_last": self._drop_last}

    def at_epoch_start(self, progress: EpochProgress) -> EpochProgress:
        return replace(progress, generators=self._generators())

    def restore(self, progress: EpochProgress) -> None:
        self.fetcher.generators.load(progress.generators)

    def _generators(self) -> dict[str, str] | None:
        """On several ranks, a stream's generators are seeded from their own states, so those are saved."""
        return self.fetcher.generators.dump() if get_world_size() > 1 else None

    def open(self, progress: EpochProgress, pool: Pool, workers: int) -> StreamPrefetcher:
        if progress.position:
            self.restore(progress)
        progress.generators = self._generators()
        self.fetcher.generators.update()
        # An epoch that is under way keeps its shard count, on which its order depends.
        if progress.position == 0:
            progress.shards = max(1, workers) if self.fetcher.dataset.shards_itself else 1
        progress.opened = True
        in_workers = workers > 0 or progress.shards > 1
        return StreamPrefetcher(self.fetcher, pool if in_workers else None, progress, get_rank())


class ShardedSource:
    def __init__(self, fetcher: RowFetcher, batch_size: int | None, drop_last: bool) -> None:
        self.fetcher = fetcher
        self._batch_size = batch_size or 1
        self._drop_last = drop_last

    def batch_count(self) -> None:
        return None

    def config(self) -> dict[str, object]:
        """The position counts rows, so it holds for any batch size and any number of ranks."""
        return {"dataset_kind": "sharded", **self.fetcher.dataset._settings()}

    def at_epoch_start(self, progress: EpochProgress) -> EpochProgress:
        return progress

    def restore(self, progress: EpochProgress) -> None:
        pass

    def open(self, progress: EpochProgress, pool: Pool, workers: int) -> ShardedPrefetcher:
        self.fetcher.generators.update()
        progress.opened = True
        stream = self.fetcher.dataset
        batches = batches_of_rank(stream, progress.epoch, progress.stream, self._batch_size, self._drop_last)
        return ShardedPrefetcher(self.fetcher, batches, pool, progress)


Source = MapSource | StreamSource | ShardedSource
