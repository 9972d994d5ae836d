"""Builds and reads loaders through a loader part, checking what the adapter returns."""

import os
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from trainconform.backend import Array, LoaderPart, LoaderPlan, Rows, Unsupported
from trainconform.backend.part import check_supported, lacks
from trainconform.harness import link
from trainconform.harness.expect import checked_array, expect_equal, require
from trainconform.harness.verdict import note
from trainconform.scenarios.loading.datasets import ID, PID, Numbered
from trainconform.scenarios.seeding import seed_globals

# More than any scenario's epoch has, so that an endless one still gets a verdict.
_MOST_BATCHES = 1000

Epoch = list[Array]


def build(part: LoaderPart, dataset: Rows, plan: LoaderPlan, resumable: bool = False) -> Any:
    check_supported(part, plan)
    seed_globals(plan.seed)
    return part.build_resumable(dataset, plan) if resumable else part.build(dataset, plan)


def batches(part: LoaderPart, loader: Any, number: int = 0) -> Iterator[Array]:
    for batch in islice(part.epoch(loader, number), _MOST_BATCHES):
        link.send(link.MessageKind.HEARTBEAT)
        yield rows_of(part, batch)


def rows_of(part: LoaderPart, batch: Any) -> Array:
    rows = checked_array(part.array(batch), "what array() returns")
    require(
        rows.ndim == 2 and rows.shape[1] > PID and rows.dtype.kind in "iu",
        f"array() must give the samples as rows of integers; found {rows.dtype}{list(rows.shape)}",
    )
    return rows


def epochs(part: LoaderPart, dataset: Rows, plan: LoaderPlan, count: int = 2) -> list[Epoch]:
    loader = build(part, dataset, plan)
    return [list(batches(part, loader, number)) for number in range(count)]


def control(part: LoaderPart, plan: LoaderPlan) -> Epoch:
    """An epoch of a harmless dataset. Call it outside `under_test`."""
    (epoch,) = epochs(part, Numbered(12), plan, 1)
    require(epoch, "a plain loader gives no batch")
    return epoch


def require_worker_processes(part: LoaderPart, plan: LoaderPlan) -> None:
    if {row[PID] for rows in control(part, plan) for row in rows} == {os.getpid()}:
        raise Unsupported("the loader's workers are not processes")


def offered(part: LoaderPart, plans: Iterable[LoaderPlan]) -> Iterator[LoaderPlan]:
    """The plans that the adapter supports, with a note on the rest."""
    for plan in plans:
        if reason := lacks(part, plan):
            note(f"left out of the sweep: {reason}")
        else:
            yield plan


def ids_by_batch(epoch: Epoch) -> list[list[int]]:
    return [rows[:, ID].tolist() for rows in epoch]


def ids(epoch: Epoch) -> list[int]:
    return [sample for batch in ids_by_batch(epoch) for sample in batch]


def columns(epoch: Epoch, which: slice) -> list[tuple[int, ...]]:
    return [tuple(row) for rows in epoch for row in rows[:, which].tolist()]


def expect_same_draws(found: Epoch, due: Epoch, which: slice, subject: str) -> None:
    drawn = dict(zip(ids(found), columns(found, which), strict=True))
    for sample, draws in zip(ids(due), columns(due, which), strict=True):
        expect_equal(drawn.get(sample), draws, f"sample {sample}'s {subject}")


def workers_of(count: int) -> str:
    return "1 worker" if count == 1 else f"{count} workers"


def setting(count: int, plan: LoaderPlan) -> str:
    """A scenario's name."""
    parts = [f"{count} samples", f"batches of {plan.batch_size}", workers_of(plan.workers)]
    parts += [name for name in ("shuffle", "drop_last") if getattr(plan, name)]
    return ", ".join(parts + ([f"{plan.ranks} ranks"] if plan.ranks else []))
