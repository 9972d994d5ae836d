"""Resuming a sharded stream, and resuming any loader with another number of workers."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace

from trainconform.backend import LoaderPart, LoaderPlan, Missing, NotRun, Unsupported
from trainconform.backend.part import check_supported
from trainconform.clause import Level, clause
from trainconform.clauses.resume import cuts
from trainconform.clauses.resume.cuts import (
    AFTER_LOOP,
    LAST_BATCH,
    Cut,
    Pass,
    Resumed,
    Setup,
    Tally,
    expect_rows,
    rows_of,
)
from trainconform.harness.excuses import Excuses
from trainconform.harness.expect import expect
from trainconform.harness.remote import Remote
from trainconform.harness.verdict import Violation, excusing, note, sweep
from trainconform.scenarios.loading import workers_of

Point = Callable[[str], AbstractContextManager[None]]

_SHUFFLED = LoaderPlan(shuffle=True, buffer_size=8)
_EVEN, _UNEVEN, _FEW = (12, 12, 12, 12), (17, 3, 9, 1, 20), (21, 13)
_STREAMS = (
    (_EVEN, _SHUFFLED),
    (_UNEVEN, _SHUFFLED),
    (_EVEN, replace(_SHUFFLED, workers=2)),
    (_UNEVEN, replace(_SHUFFLED, workers=2)),
    (_FEW, replace(_SHUFFLED, workers=3)),
    ((19, 12, 15, 21), replace(_SHUFFLED, ranks=2)),
    ((19, 12, 15, 21), replace(_SHUFFLED, ranks=2, workers=2)),
)
# The worker count at the save, and the counts after it.
_CHANGES = {2: (1, 3, 0), 0: (2,)}


def _cuts_of(setup: Setup, epochs: list[list[Pass]]) -> list[Cut]:
    first, second = (min(len(each.batches) for each in passes) for passes in epochs)
    plan = setup.plan
    # Two neighbours, so that it is another worker's turn at each.
    some = {1, first // 2, first // 2 + 1, first - 1} - {first}
    within = sorted(some) if plan.workers or plan.ranks else range(1, first)
    return [*(Cut(0, batches) for batches in (*within, LAST_BATCH, AFTER_LOOP)), Cut(1, second // 2)]


def _expect_epochs(
    point: Point, name: str, setup: Setup, saved: list[Pass], cut: Cut, resumed: list[Resumed]
) -> None:
    usual = rows_of(saved)
    with point(name):
        rows = rows_of(saved, cut.batches) + rows_of(each.rest for each in resumed)
        expect_rows(rows, usual, setup.count, "rows of the resumed epoch")
    with point(name):
        expect_rows(rows_of(each.following for each in resumed), usual, setup.count, "rows of the next epoch")


def _try_cut(loader: Remote[LoaderPart], point: Point, setup: Setup, saved: list[Pass], cut: Cut) -> None:
    name, resumed = f"{setup}; {cut}", []
    with point(name):
        resumed = cuts.resume(loader, setup, saved, cut)
    if not resumed:
        return
    _expect_epochs(point, name, setup, saved, cut, resumed)
    rests = [each.rest for each in resumed]
    if (cut.batches == 1 or cut.epoch) and all(len(rest.batches) > 1 for rest in rests):
        with point(f"{name}, and again one batch after the resume"):
            again = cuts.resume(loader, setup, rests, Cut(cut.epoch, 1))
            # What the first resume has lost is not counted twice.
            before = rows_of(saved, cut.batches)
            rows = before + rows_of(rests, 1) + rows_of(each.rest for each in again)
            expect_rows(rows, before + rows_of(rests), setup.count, "rows of the twice resumed epoch")


@clause(
    "resume.shuffled-stream",
    Level.STRICT,
    source="Hugging Face datasets, IterableDataset.state_dict",
    cost="Each restart skips rows or trains on them twice, and nothing says so.",
    cure="Save the shuffle buffer, or what rebuilds it, with each shard's position as of the last batch that "
    "was handed out.",
)
def shuffled_stream(loader: Remote[LoaderPart]) -> None:
    """A sharded stream with a shuffle buffer continues from any batch, and loses and repeats no row.

    The shards are even or uneven, and are read by 0 workers, by 2, by more workers than shards, and by 2
    ranks. The state is taken after each batch (with workers or ranks, after the first, two in the middle
    and the last two), after the loop, in the second epoch, and from a loader that has itself resumed. A new
    process restores it, finishes the epoch and reads the next. The order of the rows may change. After the
    last batch, the remainder may be empty or be the next epoch. Ranks may drop or repeat as many rows as they
    do in an uninterrupted epoch.
    """
    unmeasured: list[NotRun] = []
    with sweep("checks") as point:
        for index, (sizes, plan) in enumerate(_STREAMS):
            try:
                setup = cuts.stored(loader, sizes, plan)
                epochs = cuts.uninterrupted(loader, setup, 2)
            except (Unsupported, cuts.Refused) as reason:
                if index == 0:
                    raise
                note(f"left out: {reason}")
            except NotRun as reason:
                unmeasured.append(reason)
            else:
                for cut in _cuts_of(setup, epochs):
                    _try_cut(loader, point, setup, epochs[cut.epoch], cut)
    if unmeasured:
        raise unmeasured[0]


def _kinds_of_loader(loader: Remote[LoaderPart]) -> Iterator[Setup]:
    yield Setup((30,), LoaderPlan(shuffle=True))
    for plan in (LoaderPlan(), _SHUFFLED):
        try:
            yield cuts.stored(loader, _UNEVEN, plan)
        except Unsupported as reason:
            note(f"left out: {reason}")


def _resumable_epoch(loader: Remote[LoaderPart], setup: Setup) -> tuple[list[Pass], list[Cut]]:
    """The control: an epoch, and cuts from which it resumes with the same number of workers."""
    (saved,) = cuts.uninterrupted(loader, setup, 1)
    length = len(saved[0].batches)
    tried = [Cut(0, batches) for batches in sorted({min(3, length - 1), max(1, length - 2)})]
    try:
        with excusing(Excuses()):
            for cut in tried:
                (resumed,) = cuts.resume(loader, setup, saved, cut)
                for rows in (rows_of(saved, cut.batches) + resumed.rest.rows(), resumed.following.rows()):
                    expect_rows(rows, rows_of(saved), setup.count, "rows")
    except Violation:
        see = "resume.shuffled-stream" if setup.folder else "resume.loader-state"
        raise NotRun(f"with {setup}, even a resume with as many workers fails; see {see}") from None
    return saved, tried


def _try_change(loader: Remote[LoaderPart], point: Point, setup: Setup, saved: list[Pass], cut: Cut) -> None:
    before = setup.changed(workers=setup.plan.saved_workers)
    name = f"{before}; {cut}; resumed with {workers_of(setup.plan.workers)}"
    with point(name):
        (resumed,) = cuts.resume(loader, setup, saved, cut, may_refuse=True)
        rows = rows_of(saved, cut.batches) + resumed.rest.rows()
        if (refusal := resumed.refusal) is None:
            expect_rows(rows, rows_of(saved), setup.count, "rows of the resumed epoch")
            expect_rows(resumed.following.rows(), rows_of(saved), setup.count, "rows of the next epoch")
            return
        if refusal.flaw:
            actual = f"{refusal.text}, {refusal.flaw}"
            raise Violation("the refusal", "an error that says why", actual, see_output=True)
        repeated = Tally([], Tally.of(rows, setup.count).repeated)
        expect(not repeated.repeated, "rows before the refusal", "none repeated", str(repeated))
        note(f"refused with {refusal.text}")


@clause(
    "resume.other-worker-count",
    Level.STRICT,
    source="Grain, DataLoader",
    cost="A job that restarts on another machine skips or repeats rows, or stops with an error that gives no "
    "hint of the cause.",
    cure="Save the position apart from the workers. Otherwise save their number, compare it on a restore, "
    "and show both.",
)
def other_worker_count(loader: Remote[LoaderPart]) -> None:
    """Resumed with another number of workers, a loader loses and repeats no row, or refuses and says why.

    A shuffled map-style dataset, a sharded stream and a shuffled one are cut early and late, and go from 2
    workers to 1, 3 and 0, and from 0 to 2. A loader that cannot resume with the same number is left out. A
    refusal says why if it has a message, and either comes from a `raise` or an `assert` or shows both
    numbers. Its wording is not judged, and the result quotes it.
    """
    loader.call(check_supported, LoaderPlan(workers=1, saved_workers=2))
    reasons: list[Unsupported | NotRun] = []
    measured = False
    with sweep("resumes") as point:
        for kind in _kinds_of_loader(loader):
            for workers, others in _CHANGES.items():
                try:
                    saved, tried = _resumable_epoch(loader, kind.changed(workers=workers))
                except Missing:
                    raise
                except (Unsupported, NotRun) as reason:
                    note(f"left out: {reason}")
                    reasons.append(reason)
                    continue
                measured = True
                for other in others:
                    for cut in tried:
                        _try_change(
                            loader, point, kind.changed(workers=other, saved_workers=workers), saved, cut
                        )
    if not measured:
        raise max(reasons, key=lambda reason: isinstance(reason, NotRun))
