"""Datasets that only the loader clauses use: with their own RNG, slow, failing or iterable."""

import os
import random
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from trainconform.backend import Array
from trainconform.scenarios import loading
from trainconform.scenarios.loading import IndexDataset

DRAW_COLUMNS = {"random": slice(2, 4), "numpy.random": slice(4, 6), "the framework's generator": slice(6, 8)}
OWN_DRAWS = slice(2, 4)
ERROR_MESSAGE = "the suite's dataset cannot read this sample"
_Rng = np.random.Generator | np.random.RandomState | random.Random


@dataclass
class RandomTransform:
    """A transform with a generator of its own."""

    generator: _Rng

    def __call__(self) -> list[int]:
        return [int(self.generator.random() * 2**30) for _ in range(2)]


@dataclass
class OwnRngDataset(IndexDataset):
    """Draws two numbers per sample from an RNG in an attribute."""

    generator: _Rng

    def _read(self, index: int) -> list[int]:
        return RandomTransform(self.generator)()


@dataclass
class TransformedDataset(IndexDataset):
    transforms: list[RandomTransform]

    def _read(self, index: int) -> list[int]:
        return [draw for transform in self.transforms for draw in transform()]


@dataclass
class OneSlowSampleDataset(IndexDataset):
    """One sample is slow, so that later batches are ready first."""

    index: int

    def _read(self, index: int) -> list[int]:
        time.sleep(0.05 if index == self.index else 0)
        return []


@dataclass
class RaisingDataset(IndexDataset):
    index: int
    error: type[Exception]

    def _read(self, index: int) -> list[int]:
        if index == self.index:
            raise self.error(ERROR_MESSAGE)
        return []


@dataclass
class WorkerKillingDataset(IndexDataset):
    """The first worker to read sample `index` gets SIGKILL, as from the OOM killer."""

    index: int
    marker: Path
    consumer: int = field(default_factory=os.getpid)

    def _read(self, index: int) -> list[int]:
        if index == self.index and os.getpid() != self.consumer and not self.marker.exists():
            self.marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return []


@dataclass
class IndexStream:
    count: int
    worker: Callable[[], tuple[int, int]] | None = None

    @property
    def shards_itself(self) -> bool:
        return self.worker is not None

    def __iter__(self) -> Iterator[Array]:
        first, stride = self.worker() if self.worker else (0, 1)
        return (loading.make_row(index) for index in range(first, self.count, stride))
