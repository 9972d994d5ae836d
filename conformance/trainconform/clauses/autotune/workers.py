"""Tuning of a loader's worker count: what it may change, and what it must not."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from trainconform.backend import LoaderPart, LoaderPlan, NotRun, Rows
from trainconform.backend.part import absent
from trainconform.clause import Level, clause
from trainconform.clauses.autotune import tuning
from trainconform.clauses.autotune.tuning import BATCHES_OF_2, TUNING_STEPS
from trainconform.harness.expect import expect, expect_equal
from trainconform.harness.verdict import note, scenario, under_test
from trainconform.scenarios import loading
from trainconform.scenarios.loading import PID, Epoch, IndexDataset, RandomDataset, SlowDataset

_UPSTREAM = "Paddle, TestAutoTune"
_ALL_DRAWS = slice(PID + 1, None)


@clause(
    "autotune.disabled-keeps-workers",
    Level.CORE,
    source=_UPSTREAM,
    cost="The user cannot pin the worker count to save memory or to debug.",
    cure="Switching tuning off must undo switching it on.",
)
def disabled_keeps_workers(loader: LoaderPart) -> None:
    """With tuning off, the loader uses the requested number of workers.

    Tuning is switched on and off again. The count is read before, during and after an epoch, on an I/O-bound
    dataset and on a trivial one.
    """
    tuning.control(loader)
    # Some frameworks have no workers on other platforms: see autotune.platform-rule.
    cases = [(0, SlowDataset(60, 0.003)), (2, IndexDataset(60))]
    for asked, dataset in cases if sys.platform == "linux" else cases[:1]:
        with scenario(f"tuning off, {asked} workers asked for"), under_test("reading with tuning off"):
            native = loading.build(loader, dataset, replace(BATCHES_OF_2, workers=asked))
            expect_equal(tuning.worker_count(loader, native), asked, "workers at first")
            for _ in loading.batches(loader, native):
                expect_equal(tuning.worker_count(loader, native), asked, "workers during the epoch")
            expect_equal(tuning.worker_count(loader, native), asked, "workers after the epoch")


def _on_and_off(loader: LoaderPart, plan: LoaderPlan) -> Iterator[tuple[int, Epoch, Epoch]]:
    """Yields the epoch number and the batches with tuning on and off, for two epochs."""
    untuned = loading.epochs(loader, IndexDataset(61), plan)
    return zip(range(2), tuning.epochs(loader, SlowDataset(61, 0.002), plan), untuned, strict=True)


def _expect_same_batches(loader: LoaderPart, plan: LoaderPlan) -> None:
    rank = f", rank {plan.rank}" if plan.ranks else ""
    with scenario(f"{loading.describe(61, plan)}{rank}, tuning on against off"):
        for number, tuned, untuned in _on_and_off(loader, plan):
            loading.expect_batches(tuned, loading.ids_by_batch(untuned), f"batches of epoch {number}")


def _require_repeatable(loader: LoaderPart, dataset: Rows, plan: LoaderPlan) -> None:
    first, second = (loading.epochs(loader, dataset, plan) for _ in range(2))
    for epoch, again in zip(first, second, strict=True):
        if loading.ids(epoch) != loading.ids(again) or loading.columns(epoch, _ALL_DRAWS) != loading.columns(
            again, _ALL_DRAWS
        ):
            raise NotRun("two untuned loaders with one seed disagree; see loader.reshuffles")


@clause(
    "autotune.same-samples",
    Level.CORE,
    source=_UPSTREAM,
    cost="Samples are lost to the tuner's trials, or repeated when the worker count changes.",
    cure="Keep trial reads separate from the epoch, and drain the workers before changing their number.",
)
def same_samples(loader: LoaderPart) -> None:
    """Tuning does not change the batches, whether it starts from 0 workers or more.

    Two epochs of an I/O-bound dataset. When shuffled, each sample must appear once; autotune.same-order
    checks the order.
    """
    tuning.control(loader)
    for workers in (0, 2):
        _expect_same_batches(loader, replace(BATCHES_OF_2, workers=workers))
    for plan in loading.supported_plans(loader, [replace(BATCHES_OF_2, shuffle=True)]):
        with scenario(f"{loading.describe(61, plan)}, tuning on against off"):
            for number, tuned, untuned in _on_and_off(loader, plan):
                expect_equal(
                    sorted(loading.ids(tuned)), sorted(loading.ids(untuned)), f"samples of epoch {number}"
                )


@clause(
    "autotune.same-order",
    Level.CORE,
    source=_UPSTREAM,
    cost="Tuning changes the results, in a way that depends on the machine.",
    cure="Make the shuffle independent of the worker count and of RNG use in the tuner's trials.",
)
def same_order(loader: LoaderPart) -> None:
    """Tuning does not change the shuffle order for a given seed.

    Two epochs of an I/O-bound dataset, starting from 2 workers and from 0.
    """
    tuning.control(loader)
    for workers in (2, 0):
        plan = replace(BATCHES_OF_2, shuffle=True, workers=workers)
        _require_repeatable(loader, IndexDataset(24), plan)
        _expect_same_batches(loader, plan)


@clause(
    "autotune.distributed-sampler",
    Level.CORE,
    source=_UPSTREAM,
    cost="Ranks overlap, or disagree on the epoch's order.",
    cure="Do not replace the sampler, or advance its epoch in trials.",
)
def distributed_sampler(loader: LoaderPart) -> None:
    """With a distributed sampler, tuning does not change any rank's batches.

    Two shuffled epochs on each of 2 ranks.
    """
    tuning.control(loader)
    for rank, workers in [(0, 2), (1, 0)]:
        plan = replace(BATCHES_OF_2, shuffle=True, ranks=2, rank=rank, workers=workers)
        _require_repeatable(loader, IndexDataset(24), plan)
        _expect_same_batches(loader, plan)


@clause(
    "autotune.same-draws",
    Level.STRICT,
    source="Paddle, AuToTune",
    cost="Tuning changes the augmentation, so a run cannot be reproduced.",
    cure="Measure the real epoch, or restore the global RNG state after trial reads.",
)
def same_draws(loader: LoaderPart) -> None:
    """Tuning does not change the dataset's random numbers.

    Unshuffled, starting from 0 workers, on a dataset that uses `random` and `numpy.random`.
    """
    tuning.control(loader)
    _require_repeatable(loader, RandomDataset(24), BATCHES_OF_2)
    untuned = loading.epochs(loader, RandomDataset(24), BATCHES_OF_2)
    with scenario(f"{loading.describe(24, BATCHES_OF_2)}, a dataset that draws, tuning on against off"):
        for number, tuned in enumerate(tuning.epochs(loader, RandomDataset(24), BATCHES_OF_2)):
            loading.expect_same_draws(tuned, untuned[number], _ALL_DRAWS, f"draws in epoch {number}")


@clause(
    "autotune.any-loader",
    Level.STRICT,
    source="Paddle, AuToTune",
    cost="A global switch breaks loaders that worked, such as one for a small validation set.",
    cure="Leave a loader untuned if the tuner cannot measure it.",
)
def any_loader(loader: LoaderPart) -> None:
    """A loader that works with tuning off also works with it on.

    One loader has no batches, and another has a plain list as its batch sampler.
    """
    tuning.control(loader)
    cases = {
        LoaderPlan(batch_size=8, drop_last=True): "4 samples in batches of 8 with drop_last, so no batch",
        LoaderPlan(batches=((3, 1), (0,), (2, 2))): "a plain list as the batch sampler",
    }
    plans = list(loading.supported_plans(loader, cases))
    if not plans:
        raise absent("loader.drop_last")
    for plan in plans:
        expected = [loading.ids_by_batch(epoch) for epoch in loading.epochs(loader, IndexDataset(4), plan)]
        with scenario(f"{cases[plan]}; tuning on"):
            tuned = tuning.epochs(loader, IndexDataset(4), plan)
            expect_equal([loading.ids_by_batch(epoch) for epoch in tuned], expected, "batches")


@clause(
    "autotune.enable-alone",
    Level.STRICT,
    source="Paddle, paddle.incubate.autotune.set_config",
    cost="The setting is silently ignored.",
    cure="Apply `enable` whether or not `tuning_steps` is given.",
)
def enable_alone(loader: LoaderPart) -> None:
    """`enable` switches tuning on and off without `tuning_steps`.

    Tuning is detected by a changed worker count or by trial reads, on an I/O-bound dataset. It must first be
    detected with `tuning_steps`, and then within 1,200 batches without it.
    """
    tuning.require_detectable(loader)
    loader.autotune(False, TUNING_STEPS)
    with scenario("tuning is off; `enable` alone switches it on"), under_test("switching tuning on"):
        loader.autotune(True, None)
        detected_after = tuning.batches_until_detected(loader, 1200)
        expect(detected_after, "tuning", "on", "no sign of it in 1,200 batches")
    loader.autotune(True, TUNING_STEPS)
    with scenario("tuning is on; `enable` alone switches it off"), under_test("switching tuning off"):
        loader.autotune(False, None)
        still_on = tuning.batches_until_detected(loader, 2 * max(detected_after or 0, TUNING_STEPS))
        expect(still_on is None, "tuning", "off", "still on")


@contextmanager
def _cores(count: int) -> Iterator[None]:
    with (
        mock.patch.object(os, "cpu_count", lambda: count),
        mock.patch.object(os, "process_cpu_count", lambda: count, create=True),
        mock.patch.object(os, "sched_getaffinity", lambda pid: set(range(count)), create=True),
    ):
        yield


@clause(
    "autotune.finds-faster-setting",
    Level.STRICT,
    source="Paddle, AuToTune",
    cost="Training is starved of data, though tuning is on.",
    cure="Do not cap the candidates at the core count. A waiting worker needs no core.",
)
def finds_faster_setting(loader: LoaderPart) -> None:
    """On an I/O-bound dataset, tuning raises the worker count above 0.

    Each sample sleeps for 5 ms. The count is read after an epoch twice as long as `tuning_steps`, in up to
    three attempts. On a machine with more than 2 cores, the test is repeated with `os` patched after import
    to report 2.
    """

    def gets_workers() -> bool:
        native = loading.build(loader, SlowDataset(200, 0.005), BATCHES_OF_2)
        list(loading.batches(loader, native))
        return tuning.worker_count(loader, native) > 0

    tuning.control(loader)
    loader.autotune(True, 50)
    cores = os.cpu_count() or 1
    for count in dict.fromkeys([cores, min(cores, 2)]):
        machine = f"{count} cores" + (" (simulated)" if count != cores else "")
        note(f"tried with {machine}")
        with (
            scenario(f"5 ms of waiting for each sample, from 0 workers, {machine}"),
            _cores(count),
            under_test("tuning"),
        ):
            expect(any(gets_workers() for _ in range(3)), "workers after tuning", "1 or more", "0")
