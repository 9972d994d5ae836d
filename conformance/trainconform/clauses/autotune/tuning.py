"""Switches a loader's tuning, and tells whether it is at work."""

from dataclasses import replace
from typing import Any

from trainconform.backend import LoaderPart, LoaderPlan, NotRun, Rows
from trainconform.harness.expect import checked_count
from trainconform.harness.verdict import under_test
from trainconform.scenarios.loading.batches import (
    Epoch,
    batches,
    build,
    control,
    epochs,
)
from trainconform.scenarios.loading.datasets import Waiting

PAIRS = LoaderPlan(batch_size=2)
TUNING_STEPS = 20


def worker_count(loader: LoaderPart, native: Any) -> int:
    return checked_count(loader.workers(native), "what workers() returns")


def tuning_control(loader: LoaderPart) -> None:
    """Switching works, and so does a loader with workers. Tuning is left off."""
    loader.autotune(True, TUNING_STEPS)
    loader.autotune(False, TUNING_STEPS)
    control(loader, replace(PAIRS, workers=2))


def tuned_epochs(loader: LoaderPart, dataset: Rows, plan: LoaderPlan) -> list[Epoch]:
    """Two epochs with tuning on for them alone."""
    loader.autotune(True, TUNING_STEPS)
    try:
        with under_test("reading with tuning on"):
            return epochs(loader, dataset, plan)
    finally:
        loader.autotune(False, TUNING_STEPS)


def batches_until_tuning_shows(loader: LoaderPart, most: int) -> int | None:
    """How soon a loader with 0 workers changes that count or makes trial reads; None if it does not."""
    dataset = Waiting(40, 0.003)
    native = build(loader, dataset, PAIRS)
    consumed = 0
    for number in range(-(-most // 20)):
        for _ in batches(loader, native, number):
            consumed += 1
            if worker_count(loader, native):
                return consumed
        if dataset.reads() > len(dataset) * (number + 1):
            return consumed
    return None


def require_visible_tuning(loader: LoaderPart) -> int:
    """Returns how many batches are enough to see whether tuning is on. Tuning is left on."""
    tuning_control(loader)
    if batches_until_tuning_shows(loader, 20) is not None:
        raise NotRun("the loader is tuned though tuning is off; see autotune.disabled-keeps-workers")
    loader.autotune(True, TUNING_STEPS)
    shown_after = batches_until_tuning_shows(loader, 10 * TUNING_STEPS)
    if shown_after is None:
        raise NotRun("tuning has no visible effect here; see autotune.finds-faster-setting")
    return 2 * shown_after + TUNING_STEPS
