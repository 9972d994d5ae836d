"""Tuning of a loader's worker count: what it may change, and what it must not."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from trainconform.backend import LoaderPart, LoaderPlan, NotRun, Rows, Unsupported
from trainconform.clause import Level, clause
from trainconform.clauses.autotune.tuning import (
    PAIRS,
    TUNING_STEPS,
    batches_until_tuning_shows,
    require_visible_tuning,
    tuned_epochs,
    tuning_control,
    worker_count,
)
from trainconform.harness.expect import expect, expect_equal
from trainconform.harness.verdict import note, scenario, under_test
from trainconform.scenarios.loading.batches import (
    Epoch,
    batches,
    build,
    columns,
    epochs,
    expect_same_draws,
    ids,
    ids_by_batch,
    offered,
    setting,
)
from trainconform.scenarios.loading.datasets import PID, Drawing, Numbered, Waiting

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
    tuning_control(loader)
    # Some frameworks have no workers on other platforms: see autotune.platform-rule.
    cases = (
        [(0, Waiting(60, 0.003)), (2, Numbered(60))] if sys.platform == "linux" else [(0, Waiting(60, 0.003))]
    )
    for asked, dataset in cases:
        with scenario(f"tuning off, {asked} workers asked for"), under_test("reading with tuning off"):
            native = build(loader, dataset, replace(PAIRS, workers=asked))
            expect_equal(worker_count(loader, native), asked, "workers at first")
            for _ in batches(loader, native):
                expect_equal(worker_count(loader, native), asked, "workers during the epoch")
            expect_equal(worker_count(loader, native), asked, "workers after the epoch")


def _on_and_off(loader: LoaderPart, plan: LoaderPlan) -> Iterator[tuple[int, Epoch, Epoch]]:
    """For two epochs: the number, the batches with tuning on, and those with it off."""
    untuned = epochs(loader, Numbered(61), plan)
    return zip(range(2), tuned_epochs(loader, Waiting(61, 0.002), plan), untuned, strict=True)


def _expect_same_batches(loader: LoaderPart, plan: LoaderPlan) -> None:
    with scenario(f"{setting(61, plan)}{f', rank {plan.rank}' if plan.ranks else ''}, tuning on against off"):
        for number, tuned, untuned in _on_and_off(loader, plan):
            expect_equal(ids_by_batch(tuned), ids_by_batch(untuned), f"batches of epoch {number}")


def _require_repeatable(loader: LoaderPart, dataset: Rows, plan: LoaderPlan) -> None:
    first, second = (epochs(loader, dataset, plan) for _ in range(2))
    for epoch, again in zip(first, second, strict=True):
        if ids(epoch) != ids(again) or columns(epoch, _ALL_DRAWS) != columns(again, _ALL_DRAWS):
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
    tuning_control(loader)
    for workers in (0, 2):
        _expect_same_batches(loader, replace(PAIRS, workers=workers))
    for plan in offered(loader, [replace(PAIRS, shuffle=True)]):
        with scenario(f"{setting(61, plan)}, tuning on against off"):
            for number, tuned, untuned in _on_and_off(loader, plan):
                expect_equal(sorted(ids(tuned)), sorted(ids(untuned)), f"samples of epoch {number}")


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
    tuning_control(loader)
    for workers in (2, 0):
        plan = replace(PAIRS, shuffle=True, workers=workers)
        _require_repeatable(loader, Numbered(24), plan)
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
    tuning_control(loader)
    for rank, workers in [(0, 2), (1, 0)]:
        plan = replace(PAIRS, shuffle=True, ranks=2, rank=rank, workers=workers)
        _require_repeatable(loader, Numbered(24), plan)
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
    tuning_control(loader)
    _require_repeatable(loader, Drawing(24), PAIRS)
    untuned = epochs(loader, Drawing(24), PAIRS)
    with scenario(f"{setting(24, PAIRS)}, a dataset that draws, tuning on against off"):
        for number, tuned in enumerate(tuned_epochs(loader, Drawing(24), PAIRS)):
            expect_same_draws(tuned, untuned[number], _ALL_DRAWS, f"draws in epoch {number}")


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
    tuning_control(loader)
    cases = {
        LoaderPlan(batch_size=8, drop_last=True): "4 samples in batches of 8 with drop_last, so no batch",
        LoaderPlan(batches=((3, 1), (0,), (2, 2))): "a plain list as the batch sampler",
    }
    plans = list(offered(loader, cases))
    if not plans:
        raise Unsupported("the adapter supports neither LoaderPlan.drop_last nor LoaderPlan.batches")
    for plan in plans:
        due = [ids_by_batch(epoch) for epoch in epochs(loader, Numbered(4), plan)]
        with scenario(f"{cases[plan]}; tuning on"):
            expect_equal(
                [ids_by_batch(epoch) for epoch in tuned_epochs(loader, Numbered(4), plan)], due, "batches"
            )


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
    require_visible_tuning(loader)
    loader.autotune(False, TUNING_STEPS)
    with scenario("tuning is off; `enable` alone switches it on"), under_test("switching tuning on"):
        loader.autotune(True, None)
        shown_after = batches_until_tuning_shows(loader, 1200)
        expect(shown_after, "tuning", "on", "no sign of it in 1,200 batches")
    loader.autotune(True, TUNING_STEPS)
    with scenario("tuning is on; `enable` alone switches it off"), under_test("switching tuning off"):
        loader.autotune(False, None)
        still_on = batches_until_tuning_shows(loader, 2 * max(shown_after or 0, TUNING_STEPS))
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

    def leaves_zero() -> bool:
        native = build(loader, Waiting(200, 0.005), PAIRS)
        list(batches(loader, native))
        return worker_count(loader, native) > 0

    tuning_control(loader)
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
            expect(any(leaves_zero() for _ in range(3)), "workers after tuning", "1 or more", "0")
