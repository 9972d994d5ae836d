"""A loader's own saved state."""

import pickle
from itertools import islice
from typing import Any

from trainconform.backend import LoaderPart, LoaderPlan
from trainconform.clause import Level, clause
from trainconform.harness.expect import expect_equal
from trainconform.harness.verdict import sweep, under_test
from trainconform.scenarios.loading.batches import (
    batches,
    build,
    control,
    ids,
    ids_by_batch,
    offered,
    setting,
)
from trainconform.scenarios.loading.datasets import Numbered

_COUNT, _BATCHES = 14, 4


def _state(loader: LoaderPart, native: Any) -> bytes:
    return pickle.dumps(loader.get_state(native))


def _restored(loader: LoaderPart, plan: LoaderPlan, state: bytes) -> Any:
    native = build(loader, Numbered(_COUNT), plan, resumable=True)
    loader.set_state(native, pickle.loads(state))
    return native


def _second_epoch(loader: LoaderPart, plan: LoaderPlan) -> tuple[list[list[int]], list[bytes]]:
    """Its batches, and the state after each of them and after the loop."""
    native = build(loader, Numbered(_COUNT), plan, resumable=True)
    list(batches(loader, native, 0))
    seen = [(rows, _state(loader, native)) for rows in batches(loader, native, 1)]
    return ids_by_batch([rows for rows, _ in seen]), [*(state for _, state in seen), _state(loader, native)]


def _expect_a_whole_epoch(loader: LoaderPart, native: Any, may_begin_with_an_empty_one: bool) -> None:
    epoch = list(batches(loader, native, 1 if may_begin_with_an_empty_one else 2))
    if may_begin_with_an_empty_one and not epoch:
        epoch = list(batches(loader, native, 2))
    expect_equal(sorted(ids(epoch)), list(range(_COUNT)), "samples of the next epoch")


@clause(
    "resume.loader-state",
    Level.CORE,
    source="https://github.com/meta-pytorch/data/issues/1437",
    cost="After a restore, an epoch is empty or repeats batches.",
    cure="Count yielded batches from the restored position. A finished epoch's state should start the next "
    "epoch.",
)
def loader_state(loader: LoaderPart) -> None:
    """A stateful loader resumes from any batch, including the end of an epoch, and can resume twice in a row.

    The state is saved after each batch of the second epoch and after the loop, with 0 and 2 workers. A new
    loader must yield the remaining batches and then a full epoch. A third, restored from the second after one
    batch, must yield the rest. After the last batch, the remainder may be empty or be the next epoch.
    """
    control(loader, LoaderPlan())
    _restored(loader, LoaderPlan(), _second_epoch(loader, LoaderPlan())[1][0])
    plans = [LoaderPlan(), LoaderPlan(shuffle=True), LoaderPlan(shuffle=True, workers=2)]
    with sweep("cuts") as point:
        for plan in offered(loader, plans):
            due, states = _second_epoch(loader, plan)
            for cut, state in enumerate(states, 1):
                where = f"after batch {cut} of {_BATCHES}" if cut <= _BATCHES else "after the loop"
                with point(f"{setting(_COUNT, plan)}; the state is taken {where}"), under_test("going on"):
                    native = _restored(loader, plan, state)
                    if cut < _BATCHES:
                        expect_equal(
                            ids_by_batch(list(batches(loader, native, 1))), due[cut:], "the rest of the epoch"
                        )
                    _expect_a_whole_epoch(loader, native, may_begin_with_an_empty_one=cut == _BATCHES)
                    if cut < _BATCHES - 1:
                        second = _restored(loader, plan, state)
                        (again,) = (_state(loader, second) for _ in islice(batches(loader, second, 1), 1))
                        rest = ids_by_batch(list(batches(loader, _restored(loader, plan, again), 1)))
                        expect_equal(rest, due[cut + 1 :], "the rest, after one batch and a second restore")
