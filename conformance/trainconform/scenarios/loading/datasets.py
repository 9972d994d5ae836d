"""Datasets for loader clauses. Each row begins with the sample's id and the pid that read it.

All values fit in 31 bits, so that they survive a framework that has no int64.
"""

import os
import random
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from trainconform.backend import Array

ID, PID = 0, 1
DRAW_COLUMNS = {"random": slice(2, 4), "numpy.random": slice(4, 6), "the framework's generator": slice(6, 8)}
OWN_DRAWS = slice(2, 4)
ERROR_MESSAGE = "the suite's dataset cannot read this sample"

OwnGenerator = np.random.Generator | np.random.RandomState | random.Random


def _row(*values: int) -> Array:
    return np.array([values[0], os.getpid(), *values[1:]], np.int64)


@dataclass
class Numbered:
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Array:
        if not 0 <= index < self.count:
            raise IndexError(index)
        return _row(int(index), *self._read(int(index)))

    def _read(self, index: int) -> list[int]:
        """The rest of the row."""
        return []


@dataclass
class Drawing(Numbered):
    """Two draws from each generator, as an augmentation would make."""

    framework_draw: Callable[[], float] | None = None

    def _read(self, index: int) -> list[int]:
        sources: list[Callable[[], float]] = [random.random, np.random.random]
        if self.framework_draw is not None:
            sources.append(self.framework_draw)
        return [int(float(source()) * 2**30) for source in sources for _ in range(2)]


@dataclass
class Noise:
    """A transform with a generator of its own."""

    generator: OwnGenerator

    def __call__(self) -> list[int]:
        return [int(self.generator.random() * 2**30) for _ in range(2)]


@dataclass
class Holding(Numbered):
    """Two draws from a generator in an attribute."""

    generator: OwnGenerator

    def _read(self, index: int) -> list[int]:
        return Noise(self.generator)()


@dataclass
class Transforming(Numbered):
    transforms: list[Noise]

    def _read(self, index: int) -> list[int]:
        return [draw for transform in self.transforms for draw in transform()]


@dataclass
class OneSlow(Numbered):
    """One sample takes long, so that later batches are ready before its own."""

    index: int

    def _read(self, index: int) -> list[int]:
        time.sleep(0.05 if index == self.index else 0)
        return []


@dataclass
class Raising(Numbered):
    index: int
    error: type[Exception]

    def _read(self, index: int) -> list[int]:
        if index == self.index:
            raise self.error(ERROR_MESSAGE)
        return []


@dataclass
class Killing(Numbered):
    """The first worker process to read one sample is killed, as by the kernel when memory runs out."""

    index: int
    marker: Path
    consumer: int = field(default_factory=os.getpid)

    def _read(self, index: int) -> list[int]:
        if index == self.index and os.getpid() != self.consumer and not self.marker.exists():
            self.marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return []


@dataclass
class Waiting(Numbered):
    """Sleeps for each sample, as if it came over a network, and counts reads across processes."""

    seconds: float
    ledger: Path = field(default_factory=lambda: Path(f"reads-{time.monotonic_ns()}").absolute())

    def _read(self, index: int) -> list[int]:
        with self.ledger.open("ab") as ledger:
            ledger.write(b".")
        time.sleep(self.seconds)
        return []

    def reads(self) -> int:
        return self.ledger.stat().st_size if self.ledger.exists() else 0


@dataclass
class NumberedStream:
    count: int
    worker: Callable[[], tuple[int, int]] | None = None

    @property
    def shards_itself(self) -> bool:
        return self.worker is not None

    def __iter__(self) -> Iterator[Array]:
        first, stride = self.worker() if self.worker else (0, 1)
        return (_row(index) for index in range(first, self.count, stride))
