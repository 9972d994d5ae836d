"""A loader's own saved state."""

import pickle
from collections.abc import Iterable
from itertools import islice
from typing import Any

from trainconform.backend import Array, LoaderPart, LoaderPlan
from trainconform.clause import Level, clause
from trainconform.comparison import counts, series
from trainconform.harness import spawns
from trainconform.harness.expect import expect_equal, plotted
from trainconform.harness.remote import Remote
from trainconform.harness.verdict import sweep, under_test
from trainconform.scenarios import loading
from trainconform.scenarios.forked_workers import call_with_forks_ready
from trainconform.scenarios.loading import IndexDataset

_COUNT, _BATCHES = 14, 4


def _state(loader: LoaderPart, native: Any) -> bytes:
    return pickle.dumps(loader.get_state(native))


def _restored(loader: LoaderPart, plan: LoaderPlan, state: bytes) -> Any:
    native = loading.build(loader, IndexDataset(_COUNT), plan, resumable=True)
    loader.set_state(native, pickle.loads(state))
    return native


def _second_epoch(loader: LoaderPart, plan: LoaderPlan) -> tuple[list[list[int]], list[bytes]]:
    """Returns the second epoch's batches, and the state after each of them and after the loop."""
    native = loading.build(loader, IndexDataset(_COUNT), plan, resumable=True)
    list(loading.batches(loader, native, 0))
    seen = [(rows, _state(loader, native)) for rows in loading.batches(loader, native, 1)]
    return loading.ids_by_batch([rows for rows, _ in seen]), [
        *(state for _, state in seen),
        _state(loader, native),
    ]


def _expect_rest(rest: Iterable[Array], epoch: list[list[int]], cut: int, subject: str) -> None:
    found = loading.ids_by_batch(rest)
    numbers = range(cut + 1, max(len(epoch), cut + len(found)) + 1)
    missing: dict[int, list[int]] = {number: [] for number in numbers}
    expected, actual = missing | dict(enumerate(epoch, 1)), missing | dict(enumerate(found, cut + 1))
    with plotted("batch", series("samples", "their ids, in the order of use", expected, actual), cut):
        expect_equal(found, epoch[cut:], subject)


def _expect_resumes(
    loader: LoaderPart, plan: LoaderPlan, state: bytes, cut: int, expected: list[list[int]]
) -> None:
    native = _restored(loader, plan, state)
    if cut < _BATCHES:
        _expect_rest(loading.batches(loader, native, 1), expected, cut, "the rest of the epoch")
    # After the last batch, the loader may first finish the old epoch with no batches.
    epoch = list(loading.batches(loader, native, 1)) if cut == _BATCHES else []
    samples = loading.ids(epoch or loading.batches(loader, native, 2))
    with plotted("sample", counts("reads", "how often the next epoch has each", range(_COUNT), samples)):
        expect_equal(sorted(samples), list(range(_COUNT)), "samples of the next epoch")
    if cut < _BATCHES - 1:
        second = _restored(loader, plan, state)
        (again,) = (_state(loader, second) for _ in islice(loading.batches(loader, second, 1), 1))
        rest = loading.batches(loader, _restored(loader, plan, again), 1)
        _expect_rest(rest, expected, cut + 1, "the rest, after one batch and a second restore")


@clause(
    "resume.loader-state",
    Level.CORE,
    source="https://github.com/meta-pytorch/data/issues/1437",
    cost="After a restore, an epoch is empty or repeats batches.",
    cure="Count yielded batches from the restored position. A finished epoch's state should start the next "
    "epoch.",
)
def loader_state(loader: Remote[LoaderPart]) -> None:
    """A stateful loader resumes from any batch, including the end of an epoch, and can resume twice in a row.

    The state is saved after each batch of the second epoch and after the loop, with 0 and 2 workers. A new
    loader must yield the remaining batches and then a full epoch. A third, restored from the second after one
    batch, must yield the rest. After the last batch, the remainder may be empty or be the next epoch.
    """
    call_with_forks_ready(loader, _sweep_cuts)


def _sweep_cuts(loader: LoaderPart) -> None:
    loading.control(loader, LoaderPlan())
    _restored(loader, LoaderPlan(), _second_epoch(loader, LoaderPlan())[1][0])
    plans = [LoaderPlan(), LoaderPlan(shuffle=True), LoaderPlan(shuffle=True, workers=2)]
    with sweep("cuts") as point:
        for plan in loading.supported_plans(loader, plans):
            expected, states = _second_epoch(loader, plan)
            for cut, state in enumerate(states, 1):
                where = f"after batch {cut} of {_BATCHES}" if cut <= _BATCHES else "after the loop"
                name = f"{loading.describe(_COUNT, plan)}; the state is taken {where}"
                with point(name), under_test("going on"), spawns.as_forks():
                    _expect_resumes(loader, plan, state, cut, expected)
