"""What a loader reads: an indexed dataset with its sampler, or a stream. Each opens an epoch's feed."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from trainref.distributed import get_rank
from trainref.io.feed import IndexFeed, StreamFeed
from trainref.io.pool import Pool
from trainref.io.progress import Progress
from trainref.io.reader import IndexReader, StreamReader
from trainref.io.sampler import BatchSampler, DistributedBatchSampler


def platform_has_workers() -> bool:
    """Workers are forked, which Windows cannot do and macOS's libraries do not survive."""
    return sys.platform not in ("darwin", "win32")


class IndexSource:
    def __init__(self, reader: IndexReader, sampler: Any) -> None:
        self.reader = reader
        self.sampler = sampler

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

    def sampler_epoch(self) -> int | None:
        epoch = getattr(self.sampler, "epoch", None)
        return epoch if isinstance(epoch, int) and hasattr(self.sampler, "set_epoch") else None

    def restore_sampler(self, progress: Progress) -> None:
        if progress.sampler_epoch is not None and self.sampler_epoch() is not None:
            self.sampler.set_epoch(progress.sampler_epoch)

    def open(self, progress: Progress, pool: Pool, workers: int) -> IndexFeed:
        if progress.position and progress.opened and isinstance(self.sampler, Iterator):
            raise RuntimeError("cannot go on after close() or an error: batch_sampler can be read only once")
        if progress.position or progress.opened:
            self.restore_sampler(progress)
        progress.sampler_epoch = self.sampler_epoch()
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

    def sampler_epoch(self) -> None:
        return None

    def restore_sampler(self, progress: Progress) -> None:
        """A stream has no sampler."""

    def open(self, progress: Progress, pool: Pool, workers: int) -> StreamFeed:
        # An epoch that is under way keeps its shard count, on which its order depends.
        if progress.position == 0:
            progress.shards = max(1, workers) if self.reader.dataset.shards_itself else 1
        progress.opened = True
        in_workers = workers > 0 or progress.shards > 1
        return StreamFeed(self.reader, pool if in_workers else None, progress, get_rank())
