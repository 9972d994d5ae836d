"""What a loader reads: an indexed dataset with its sampler, or a stream. Each opens an epoch's feed."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from trainref.distributed import get_rank, get_world_size
from trainref.io.feed import IndexFeed, StreamFeed
from trainref.io.pool import Pool
from trainref.io.progress import Progress
from trainref.io.rank_change import deals_known_order
from trainref.io.reader import IndexReader, StreamReader
from trainref.io.sampler import BatchSampler, DistributedBatchSampler
from trainref.io.search import HeldGenerators


def platform_has_workers() -> bool:
    """Workers are forked, which Windows cannot do and macOS's libraries do not survive."""
    return sys.platform not in ("darwin", "win32")


class IndexSource:
    def __init__(self, reader: IndexReader, sampler: Any) -> None:
        self.reader = reader
        self.sampler = sampler
        is_fixed = deals_known_order(sampler) or isinstance(sampler, list | tuple)
        self._held = HeldGenerators({} if is_fixed else {"batch_sampler": sampler})

    def batch_count(self) -> int | None:
        """Known only where it cannot change from epoch to epoch."""
        sampler: Any = self.sampler
        if isinstance(sampler, Sequence) or type(sampler) in (BatchSampler, DistributedBatchSampler):
            with contextlib.suppress(TypeError):
                return len(sampler)
        return None

    def plan(self) -> dict[str, object]:
        """What a saved position is only meaningful with."""

        def setting(name: str) -> object:
            value = getattr(self.sampler, name, None)
            return value if isinstance(value, int) else None

        length = None
        with contextlib.suppress(TypeError, NotImplementedError):
            length = len(self.reader.dataset)
        return {
            "dataset_kind": "map",
            "dataset_length": length,
            "batch_size": setting("batch_size"),
            "batch_count": self.batch_count(),
            "drop_last": setting("drop_last"),
            "shuffle": setting("shuffle"),
            "num_replicas": setting("nranks"),
        }

    def with_epochs_start(self, progress: Progress) -> Progress:
        """With what the order of an epoch that begins now depends on."""
        return replace(progress, sampler_epoch=self._sampler_epoch(), generators=self._held.dump())

    def _sampler_epoch(self) -> int | None:
        epoch = getattr(self.sampler, "epoch", None)
        return epoch if isinstance(epoch, int) and hasattr(self.sampler, "set_epoch") else None

    def restore(self, progress: Progress) -> None:
        self._held.load(progress.generators)
        if progress.sampler_epoch is not None and self._sampler_epoch() is not None:
            self.sampler.set_epoch(progress.sampler_epoch)

    def open(self, progress: Progress, pool: Pool, workers: int) -> IndexFeed:
        if progress.position and progress.opened and isinstance(self.sampler, Iterator):
            raise RuntimeError("cannot go on after close() or an error: batch_sampler can be read only once")
        if progress.position or progress.opened:
            self.restore(progress)
        progress.sampler_epoch, progress.generators = self._sampler_epoch(), self._held.dump()
        self.reader.held.update()
        progress.opened = True
        rank = getattr(self.sampler, "local_rank", get_rank())
        return IndexFeed(self.reader, self.sampler, pool, progress, rank)


class StreamSource:
    def __init__(self, reader: StreamReader, batch_size: int | None, drop_last: bool) -> None:
        self.reader = reader
        self._batch_size = batch_size
        self._drop_last = drop_last

    def batch_count(self) -> None:
        return None

    def plan(self) -> dict[str, object]:
        return {"dataset_kind": "stream", "batch_size": self._batch_size, "drop_last": self._drop_last}

    def with_epochs_start(self, progress: Progress) -> Progress:
        return replace(progress, generators=self._generators())

    def restore(self, progress: Progress) -> None:
        self.reader.held.load(progress.generators)

    def _generators(self) -> dict[str, str] | None:
        """On several ranks, their seeds come from their own states."""
        return self.reader.held.dump() if get_world_size() > 1 else None

    def open(self, progress: Progress, pool: Pool, workers: int) -> StreamFeed:
        if progress.position:
            self.restore(progress)
        progress.generators = self._generators()
        self.reader.held.update()
        # An epoch that is under way keeps its shard count, on which its order depends.
        if progress.position == 0:
            progress.shards = max(1, workers) if self.reader.dataset.shards_itself else 1
        progress.opened = True
        in_workers = workers > 0 or progress.shards > 1
        return StreamFeed(self.reader, pool if in_workers else None, progress, get_rank())
