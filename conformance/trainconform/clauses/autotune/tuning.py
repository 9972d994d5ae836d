"""Switches a loader's tuning on and off, and detects whether it is active."""

from dataclasses import replace
from typing import Any

from trainconform.backend import LoaderPart, LoaderPlan, NotRun, Rows
from trainconform.harness.expect import checked_count
from trainconform.harness.verdict import under_test
from trainconform.scenarios import loading
from trainconform.scenarios.loading import Epoch, SlowDataset

BATCHES_OF_2 = LoaderPlan(batch_size=2)
TUNING_STEPS = 20


def worker_count(loader: LoaderPart, native: Any) -> int:
    return checked_count(loader.workers(native), "what workers() returns")


def control(loader: LoaderPart) -> None:
    """Checks that the switch and a loader with workers both work. Leaves tuning off."""
    loader.autotune(True, TUNING_STEPS)
    loader.autotune(False, TUNING_STEPS)
    loading.control(loader, replace(BATCHES_OF_2, workers=2))


def epochs(loader: LoaderPart, dataset: Rows, plan: LoaderPlan) -> list[Epoch]:
    """Reads two epochs with tuning on, and then switches it off."""
    loader.autotune(True, TUNING_STEPS)
    try:
        with under_test("reading with tuning on"):
            return loading.epochs(loader, dataset, plan)
    finally:
        loader.autotune(False, TUNING_STEPS)


def batches_until_detected(loader: LoaderPart, most: int) -> int | None:
    """Batches read until a loader with 0 workers adds some or makes trial reads; None if it never does."""
    dataset = SlowDataset(40, 0.003)
    native = loading.build(loader, dataset, BATCHES_OF_2)
    consumed = 0
    for number in range(-(-most // 20)):
        for _ in loading.batches(loader, native, number):
            consumed += 1
            if worker_count(loader, native):
                return consumed
        if dataset.reads() > len(dataset) * (number + 1):
            return consumed
    return None


def require_detectable(loader: LoaderPart) -> int:
    """Returns the number of batches needed to detect tuning. Leaves tuning on."""
    control(loader)
    if batches_until_detected(loader, 20) is not None:
        raise NotRun("the loader is tuned though tuning is off; see autotune.disabled-keeps-workers")
    loader.autotune(True, TUNING_STEPS)
    detected_after = batches_until_detected(loader, 10 * TUNING_STEPS)
    if detected_after is None:
        raise NotRun("tuning has no visible effect here; see autotune.finds-faster-setting")
    return 2 * detected_after + TUNING_STEPS
