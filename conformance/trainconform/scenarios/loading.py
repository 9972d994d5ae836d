"""Datasets, and functions that build and read loaders, for the loader, autotune and resume clauses.

Each row begins with the sample's id and the pid that read it. All values fit in 31 bits, so that they
survive a framework that has no int64.
"""

import os
import random
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from trainconform.arrays import dtype_and_shape
from trainconform.backend import Array, LoaderPart, LoaderPlan, Rows, Unsupported
from trainconform.backend.part import check_supported, lacks
from trainconform.harness import link
from trainconform.harness.expect import expect_equal, require, to_numpy
from trainconform.harness.verdict import note
from trainconform.scenarios.seeding import seed_globals

ID, PID = 0, 1
# More than any scenario's epoch has, so that an infinite loader still gets a verdict.
_MAX_BATCHES = 1000
Epoch = list[Array]


def make_row(*values: int) -> Array:
    return np.array([values[0], os.getpid(), *values[1:]], np.int64)


@dataclass
class IndexDataset:
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Array:
        if not 0 <= index < self.count:
            raise IndexError(index)
        return make_row(int(index), *self._read(int(index)))

    def _read(self, index: int) -> list[int]:
        """The rest of the row."""
        return []


@dataclass
class RandomDataset(IndexDataset):
    """Two draws from each generator, as an augmentation would make."""

    framework_draw: Callable[[], float] | None = None

    def _read(self, index: int) -> list[int]:
        sources: list[Callable[[], float]] = [random.random, np.random.random]
        if self.framework_draw is not None:
            sources.append(self.framework_draw)
        return [int(float(source()) * 2**30) for source in sources for _ in range(2)]


@dataclass
class SlowDataset(IndexDataset):
    """Sleeps for each sample, as if it came over a network, and counts reads across processes.

    It is not in the autotune folder, because a spawned worker would then import every clause, and the tuner
    times its workers.
    """

    seconds: float
    log: Path = field(default_factory=lambda: Path(f"reads-{time.monotonic_ns()}").absolute())

    def _read(self, index: int) -> list[int]:
        with self.log.open("ab") as log:
            log.write(b".")
        time.sleep(self.seconds)
        return []

    def reads(self) -> int:
        return self.log.stat().st_size if self.log.exists() else 0


def build(part: LoaderPart, dataset: Rows, plan: LoaderPlan, resumable: bool = False) -> Any:
    check_supported(part, plan)
    seed_globals(plan.seed)
    return part.build_resumable(dataset, plan) if resumable else part.build(dataset, plan)


def batches(part: LoaderPart, loader: Any, number: int = 0) -> Iterator[Array]:
    for batch in islice(part.epoch(loader, number), _MAX_BATCHES):
        link.send(link.MessageKind.HEARTBEAT)
        yield rows_of(part, batch)


def rows_of(part: LoaderPart, batch: Any) -> Array:
    rows = to_numpy(part, batch)
    require(
        rows.ndim == 2 and rows.shape[1] > PID and rows.dtype.kind in "iu",
        f"array() must give the samples as rows of integers; found {dtype_and_shape(rows)}",
    )
    return rows


def epochs(part: LoaderPart, dataset: Rows, plan: LoaderPlan, count: int = 2) -> list[Epoch]:
    loader = build(part, dataset, plan)
    return [list(batches(part, loader, number)) for number in range(count)]


def control(part: LoaderPart, plan: LoaderPlan) -> Epoch:
    """An epoch of a harmless dataset. Call it outside `under_test`."""
    (epoch,) = epochs(part, IndexDataset(12), plan, 1)
    require(epoch, "a simple loader yields no batch")
    return epoch


def require_map_style(part: LoaderPart) -> None:
    """For a promise that a stream does not make, since its workers and ranks each batch their own share."""
    if part.streams_only:
        raise Unsupported("the framework has no map-style loader", lacking_in="framework")


def supported_plans(part: LoaderPart, plans: Iterable[LoaderPlan]) -> Iterator[LoaderPlan]:
    """The plans that the adapter supports, with a note on the rest."""
    for plan in plans:
        if reason := lacks(part, plan):
            note(f"left out: {reason}")
        else:
            yield plan


def ids_by_batch(epoch: Iterable[Array]) -> list[list[int]]:
    return [rows[:, ID].tolist() for rows in epoch]


def ids(epoch: Iterable[Array]) -> list[int]:
    return [sample for batch in ids_by_batch(epoch) for sample in batch]


def columns(epoch: Epoch, which: slice) -> list[tuple[int, ...]]:
    return [tuple(row) for rows in epoch for row in rows[:, which].tolist()]


def expect_batches(epoch: Iterable[Array], expected: list[list[int]], subject: str) -> None:
    expect_equal(ids_by_batch(epoch), expected, subject)


def expect_same_draws(found: Epoch, expected: Epoch, which: slice, subject: str) -> None:
    drawn = dict(zip(ids(found), columns(found, which), strict=True))
    for sample, draws in zip(ids(expected), columns(expected, which), strict=True):
        expect_equal(drawn.get(sample), draws, f"sample {sample}'s {subject}")


def workers_of(count: int) -> str:
    return "1 worker" if count == 1 else f"{count} workers"


def describe(count: int, plan: LoaderPlan) -> str:
    """A scenario's name."""
    parts = [f"{count} samples", f"batches of {plan.batch_size}", workers_of(plan.workers)]
    parts += [name for name in ("shuffle", "drop_last") if getattr(plan, name)]
    return ", ".join(parts + ([f"{plan.ranks} ranks"] if plan.ranks else []))
