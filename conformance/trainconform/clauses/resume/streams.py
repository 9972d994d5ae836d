"""Resuming a sharded stream, and resuming any loader with another number of workers."""

from collections.abc import Callable, Iterable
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
from trainconform.harness.verdict import Violation, excusing, note, scenario, sweep
from trainconform.scenarios.loading import workers_of

Point = Callable[[str], AbstractContextManager[None]]
Sizes = tuple[int, ...]

_SHUFFLED = LoaderPlan(shuffle=True, buffer_size=8)
_EVEN, _UNEVEN, _FEW, _FOR_RANKS = (12, 12, 12, 12), (17, 3, 9, 1, 20), (21, 13), (19, 12, 15, 21)
_MAP_STYLE: Sizes = (30,)
_STREAMS = (
    (_EVEN, _SHUFFLED),
    (_UNEVEN, _SHUFFLED),
    (_EVEN, replace(_SHUFFLED, workers=2)),
    (_UNEVEN, replace(_SHUFFLED, workers=2)),
    (_FEW, replace(_SHUFFLED, workers=3)),
    (_FOR_RANKS, replace(_SHUFFLED, ranks=2)),
    (_FOR_RANKS, replace(_SHUFFLED, ranks=2, workers=2)),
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


def _try_cut(loader: Remote[LoaderPart], point: Point, setup: Setup, saved: list[Pass], cut: Cut) -> None:
    name, usual, resumed = f"{setup}; {cut}", rows_of(saved), []
    with point(name):
        resumed = cuts.resume(loader, setup, saved, cut)
        rows = rows_of(saved, cut.batches) + rows_of(each.rest for each in resumed)
        expect_rows(rows, usual, setup.count, "rows of the resumed epoch")
    if resumed:
        # Apart, so that a known loss in the resumed epoch does not hide one here.
        with scenario(name, independent=True):
            following = rows_of(each.following for each in resumed)
            expect_rows(following, usual, setup.count, "rows of the next epoch")


def _control_resume(loader: Remote[LoaderPart], setup: Setup, saved: list[Pass], cut: Cut) -> list[Resumed]:
    """Raises NotRun unless one resume, with nothing changed, has the right rows."""
    try:
        with excusing(Excuses()):
            resumed = cuts.resume(loader, setup, saved, cut)
        this_epoch = rows_of(saved, cut.batches) + rows_of(each.rest for each in resumed)
        for rows in (this_epoch, rows_of(each.following for each in resumed)):
            expect_rows(rows, rows_of(saved), setup.count, "rows")
    except Violation:
        see = "resume.shuffled-stream" if setup.folder else "resume.loader-state"
        raise NotRun(f"with {setup}, even one resume with nothing changed fails; see {see}") from None
    return resumed


def _try_each(check: Callable[[Sizes, LoaderPlan], None], cases: Iterable[tuple[Sizes, LoaderPlan]]) -> None:
    """A case that is unsupported, or whose control fails, is left out. Raises its reason if all are."""
    cases, reasons = list(cases), list[Unsupported | NotRun]()
    for case in cases:
        try:
            check(*case)
        except Missing:
            raise
        except (Unsupported, NotRun) as reason:
            reasons.append(reason)
    if len(reasons) == len(cases):
        raise max(reasons, key=lambda reason: isinstance(reason, NotRun))
    for each in reasons:
        note(f"left out: {each}")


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
    and the last two), after the loop, and in the second epoch. A new process restores it, finishes the epoch
    and reads the next. The order of the rows may change. After the last batch, the remainder may be empty or
    be the next epoch. Ranks may drop or repeat as many rows as they do in an uninterrupted epoch.
    """
    unmeasured: list[NotRun] = []
    with sweep("cuts") as point:
        for index, (sizes, plan) in enumerate(_STREAMS):
            try:
                setup = cuts.stored(loader, sizes, plan)
                epochs = cuts.uninterrupted(loader, setup, 2)
            except Missing:
                raise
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


@clause(
    "resume.stream-twice",
    Level.STRICT,
    source="LitData, StreamingDataLoader",
    cost="The first restart in an epoch works, and the second skips rows or trains on them twice.",
    cure="A restored loader's state must count from the start of the epoch, and name that epoch.",
)
def stream_twice(loader: Remote[LoaderPart]) -> None:
    """A sharded stream that has resumed can be saved and resumed again, and loses and repeats no row.

    Streams with and without a shuffle, and with 0 and 2 workers or ranks, are cut early in the first epoch
    and in the middle of the second. The resumed loader is cut again after one batch. A stream whose first
    resume fails is left out.
    """

    def check(sizes: Sizes, plan: LoaderPlan) -> None:
        setup = cuts.stored(loader, sizes, plan)
        epochs = cuts.uninterrupted(loader, setup, 2)
        for cut in (Cut(0, 1), Cut(1, min(len(each.batches) for each in epochs[1]) // 2)):
            saved = epochs[cut.epoch]
            rests = [each.rest for each in _control_resume(loader, setup, saved, cut)]
            if min(len(rest.batches) for rest in rests) < 2:
                raise NotRun(f"with {setup}, a rank has too few batches for two cuts")
            with point(f"{setup}; {cut}, and again one batch after the resume"):
                again = cuts.resume(loader, setup, rests, Cut(cut.epoch, 1))
                rows = rows_of(saved, cut.batches) + rows_of(rests, 1) + rows_of(each.rest for each in again)
                expect_rows(rows, rows_of(saved), setup.count, "rows of the twice resumed epoch")

    plans = [replace(plan, workers=workers) for plan in (LoaderPlan(), _SHUFFLED) for workers in (0, 2)]
    with sweep("second resumes") as point:
        _try_each(check, [*((_UNEVEN, plan) for plan in plans), (_FOR_RANKS, replace(_SHUFFLED, ranks=2))])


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

    A map-style dataset and a sharded stream, shuffled and not, are cut early and late, and go from 2 workers
    to 1, 3 and 0, and from 0 to 2. A loader that cannot resume with the same number is left out. A refusal
    says why if it has a message, and either comes from a `raise` or an `assert` or shows both numbers. Its
    wording is not judged, and the result quotes it.
    """
    loader.call(check_supported, LoaderPlan(workers=1, saved_workers=2))

    def check(sizes: Sizes, plan: LoaderPlan) -> None:
        setup = Setup(sizes, plan) if sizes is _MAP_STYLE else cuts.stored(loader, sizes, plan)
        (saved,) = cuts.uninterrupted(loader, setup, 1)
        length = len(saved[0].batches)
        for batches in sorted({min(3, length - 1), max(1, length - 2)}):
            _control_resume(loader, setup, saved, cut := Cut(0, batches))
            for workers in _CHANGES[plan.workers]:
                _try_change(
                    loader, point, setup.changed(workers=workers, saved_workers=plan.workers), saved, cut
                )

    kinds = [(_MAP_STYLE, LoaderPlan()), (_MAP_STYLE, LoaderPlan(shuffle=True))]
    kinds += [(_UNEVEN, LoaderPlan()), (_UNEVEN, _SHUFFLED)]
    with sweep("resumes") as point:
        _try_each(
            check, [(sizes, replace(plan, workers=count)) for sizes, plan in kinds for count in _CHANGES]
        )
