"""The loader part: batches, worker processes, and the tuning of their number."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from trainconform.backend.net import Array
from trainconform.backend.part import Part, absent, feature


class Rows(Protocol):
    """A map-style dataset whose samples are rows of integers. It can be pickled."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Array: ...


class Stream(Protocol):
    """An iterable dataset of such rows."""

    @property
    def shards_itself(self) -> bool:
        """Whether it asks `LoaderPart.worker` and yields only that worker's share."""

    def __iter__(self) -> Iterator[Array]: ...


@dataclass(frozen=True, kw_only=True)
class LoaderPlan:
    """One loader. Fields made by `feature` are listed in `LoaderPart.supports`."""

    batch_size: int = 4
    seed: int = 0
    """For the framework's generator. The suite has seeded `random` and `numpy.random` with it."""
    rank: int = 0

    workers: int = feature(0)
    shuffle: bool = feature(False)
    drop_last: bool = feature(False)
    ranks: int | None = feature(None)
    """Use the distributed sampler, as number `rank` of this many. No other process runs."""
    batches: tuple[tuple[int, ...], ...] | None = feature(None)
    """Use this plain list of index lists as the batch sampler."""
    buffer_size: int | None = feature(None)
    """With `shuffle`, the rows in the shuffle buffer of `build_sharded`. Ignore it if there is no buffer."""
    saved_workers: int | None = feature(None)
    """`set_state` will get a state that was taken with this many workers. Do not convert or check it."""


class LoaderPart(Part, ABC):
    streams_only: bool = False
    """The framework has no map-style loader, so `build` puts the dataset behind a stream of indices."""
    forks_for_spawn: bool = False
    """Its workers are spawned, and importing the framework reads nothing that a loader sets for them.

    Where a new Python would show nothing more, they are then forked from the imported adapter.
    """

    @abstractmethod
    def build(self, dataset: Rows, plan: LoaderPlan) -> Any:
        """Seed the framework as its docs say, and make a loader. Keep no reference to it."""

    def build_stream(self, stream: Stream, plan: LoaderPlan) -> Any:
        """The same for an iterable dataset."""
        raise absent("loader.build_stream")

    def build_resumable(self, dataset: Rows, plan: LoaderPlan) -> Any:
        """The loader that `get_state` and `set_state` get, if the framework has another class for that."""
        return self.build(dataset, plan)

    def write_shards(self, shards: Sequence[Array], folder: Path) -> None:
        """Store the shards in this empty folder, if the framework reads files. Each is a matrix of rows."""

    def build_sharded(self, shards: Sequence[Array], folder: Path, plan: LoaderPlan) -> Any:
        """A loader with saved state over the framework's own sharded stream.

        Another process has called `write_shards` with the same shards and folder. The framework divides the
        rows among workers and `plan.ranks`. With `plan.shuffle` it shuffles them, in its own way.
        """
        raise absent("loader.build_sharded")

    def epoch(self, loader: Any, number: int) -> Iterable[Any]:
        """The batches of an epoch, counted from 0. Call `set_epoch` here if the docs ask for it."""
        batches: Iterable[Any] = loader
        return batches

    def array(self, batch: Any) -> Array:
        """A batch as a matrix, one row for each sample. Do not copy if the framework need not."""
        return np.asarray(batch)

    def draw(self) -> float:
        """A number in [0, 1) from the framework's global generator. Datasets call it in workers."""
        raise absent("loader.draw")

    def worker(self) -> tuple[int, int]:
        """The calling worker's index and the number of workers; (0, 1) outside one."""
        raise absent("loader.worker")

    def get_state(self, loader: Any) -> Any:
        """The loader's saved state, after the last batch that it handed out. It must be picklable."""
        raise absent("loader.get_state")

    def set_state(self, loader: Any, state: Any) -> None:
        raise absent("loader.get_state")

    def autotune(self, enable: bool, steps: int | None) -> None:
        """Switch the tuning of later loaders. If `steps` is None, do not mention it."""
        raise absent("loader.autotune")

    def workers(self, loader: Any) -> int:
        """How many workers the loader says that it uses now."""
        raise absent("loader.autotune")

    def set_config(self, config: Mapping[str, Any] | str) -> None:
        """Paddle's `autotune.set_config`, for clauses of level `paddle`."""
        raise absent("loader.set_config")
