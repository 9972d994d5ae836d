"""What a loader does when its dataset fails, a worker dies, or its consumer goes away."""

import gc
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from trainconform.backend import LoaderPart, LoaderPlan, Missing, Rows, Unsupported
from trainconform.clause import Level, clause
from trainconform.clauses.loader.datasets import ERROR_MESSAGE, RaisingDataset, WorkerKillingDataset
from trainconform.clauses.loader.leaks import LeakDetector
from trainconform.harness.expect import brief, expect, require
from trainconform.harness.remote import Remote, value_of
from trainconform.harness.second_process import SecondProcess
from trainconform.harness.verdict import attempt, describe, messages_of, scenario, under_test
from trainconform.harness.waiting import wait_until
from trainconform.scenarios import loading
from trainconform.scenarios.forked_workers import call_with_forks
from trainconform.scenarios.loading import PID, Epoch, IndexDataset

_TWO_WORKERS = LoaderPlan(batch_size=2, workers=2)
_WITH_AND_WITHOUT_WORKERS = (_TWO_WORKERS, LoaderPlan(batch_size=2))
# In the first worker's batch, in the second's, and in the last.
_BAD_SAMPLES = (5, 3, 11)
# An error keeps its failed iterator alive. Collecting that could stall a later scenario with its shutdown.
_earlier_errors: list[BaseException | None] = []


def _reads_in_process(part: LoaderPart) -> bool:
    return {row[PID] for rows in loading.control(part, _TWO_WORKERS) for row in rows} == {os.getpid()}


def _require_worker_processes(loader: Remote[LoaderPart]) -> None:
    if loader.shared("reads in process", lambda: loader.call(_reads_in_process)):
        raise Unsupported("the loader's workers are not processes", lacking_in="neither")


def _read(loader: LoaderPart, dataset: Rows, plan: LoaderPlan) -> tuple[list[int], BaseException | None]:
    """Returns the samples of one epoch, and the exception that ended it early."""
    epoch: Epoch = []
    native = loading.build(loader, dataset, plan)

    def read() -> None:
        try:
            epoch.extend(loading.batches(loader, native))
        finally:
            if isinstance(dataset, WorkerKillingDataset):
                # torch reports a death from a SIGCHLD handler too, which would raise in the suite's own code.
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    with under_test("reading the epoch"):
        _, error = attempt(read)
    _earlier_errors.append(error)
    gc.freeze()  # after a quiet end no error holds it, and it may be in a cycle of garbage
    return loading.ids(epoch), error


@clause(
    "loader.worker-error",
    Level.CORE,
    source="Paddle, paddle.io.DataLoader",
    cost="The job hangs, or fails with an error that hides the cause.",
    cure="Send the exception, with its message and traceback, to the main process and raise it there.",
)
def worker_error(loader: Remote[LoaderPart]) -> None:
    """An exception in the dataset reaches the training loop with its message, with or without workers.

    The exception may be wrapped in another. A message that is only printed does not count.
    """
    call_with_forks(loader, _expect_errors_arrive)


def _expect_errors_arrive(loader: LoaderPart) -> None:
    for plan in loading.supported_plans(loader, _WITH_AND_WITHOUT_WORKERS):
        loading.control(loader, plan)
        for bad in _BAD_SAMPLES:
            with scenario(f"{loading.describe(12, plan)}; sample {bad} raises a ValueError"):
                seen, error = _read(loader, RaisingDataset(12, bad, ValueError), plan)
                got = describe(error) if error else f"no exception, and the samples {seen}"
                has_message = ERROR_MESSAGE in messages_of(error)
                expect(has_message, "what the consumer gets", "the dataset's message", got)


@clause(
    "loader.worker-death",
    Level.CORE,
    source="torch, DataLoader; Paddle, paddle.io.DataLoader",
    cost="The job hangs while holding its machines, or silently skips samples.",
    cure="While waiting for a batch, check that the workers are alive.",
)
def worker_death(loader: Remote[LoaderPart]) -> None:
    """A killed worker causes an error, not a hang.

    Each worker in turn gets SIGKILL while reading a sample, including in the last batch. A loader that
    replaces the worker and delivers the whole epoch also passes.
    """
    _require_worker_processes(loader)
    for bad in _BAD_SAMPLES:
        with scenario(f"{loading.describe(12, _TWO_WORKERS)}; the worker that reads sample {bad} is killed"):
            loader.call(_read_with_killed_worker, bad)


def _read_with_killed_worker(loader: LoaderPart, bad: int) -> None:
    marker = Path(f"killed-{bad}").absolute()
    seen, error = _read(loader, WorkerKillingDataset(12, bad, marker), _TWO_WORKERS)
    require(marker.exists(), "the fault never fired: no worker was killed")
    whole = sorted(seen) == list(range(12))
    expect(error or whole, "the epoch's end", "an error", f"a quiet end after the samples {seen}")


@clause(
    "loader.no-short-epoch",
    Level.STRICT,
    source="torch and Paddle, DataLoader",
    cost="Epochs silently end early or lose a batch.",
    cure="Catch `StopIteration` around the dataset's `__getitem__`, and raise a `RuntimeError` from it.",
)
def no_short_epoch(loader: Remote[LoaderPart]) -> None:
    """A stray `StopIteration` in a map-style dataset raises an error instead of ending the epoch."""
    call_with_forks(loader, _expect_no_quiet_end)


def _expect_no_quiet_end(loader: LoaderPart) -> None:
    loading.require_map_style(loader)
    for plan in loading.supported_plans(loader, reversed(_WITH_AND_WITHOUT_WORKERS)):
        loading.control(loader, plan)
        for bad in _BAD_SAMPLES:
            with scenario(f"{loading.describe(12, plan)}; sample {bad} raises StopIteration"):
                seen, error = _read(loader, RaisingDataset(12, bad, StopIteration), plan)
                expect(error, "the epoch's end", "an error", f"a quiet end after the samples {brief(seen)}")


@clause(
    "loader.no-leftovers",
    Level.STRICT,
    source="Paddle, paddle.io.DataLoader",
    cost="Workers and shared memory pile up until the machine runs out.",
    cure="Stop workers when the iterator is dropped, have them watch the main process, and use anonymous "
    "shared memory.",
)
def no_leftovers(loader: Remote[LoaderPart]) -> None:
    """No process, thread or shared memory leaks after a `break`, an error or the death of the main process.

    The loader and its iterator are dropped and garbage-collected, and whatever remains must go within the
    hang timeout. Helpers that a normal epoch starts for the life of the process do not count, nor do
    multiprocessing's fork server and resource tracker. Needs Linux.
    """
    _require_worker_processes(loader)
    if sys.platform != "linux":
        raise Missing("finding what was left behind needs Linux")
    for event, cause in [
        ("the consumer breaks out of the loop, 3 times", _break_early),
        ("the dataset raises", _raise_in_dataset),
    ]:
        with scenario(f"2 workers; {event}"):
            loader.call(_end_early, cause)
    with scenario("2 workers; the consumer gets SIGKILL"):
        value_of(loader.watch(_kill_a_consumer))


def _end_early(loader: LoaderPart, cause: Callable[[LoaderPart, LeakDetector], None]) -> None:
    loading.control(loader, _TWO_WORKERS)
    leaks = LeakDetector()
    _expect_nothing_left(leaks, lambda: cause(loader, leaks))


def _expect_nothing_left(leaks: LeakDetector, end_the_epoch: Callable[[], None]) -> None:
    with under_test("ending the epoch early"):
        end_the_epoch()
        gc.collect()
    gone = wait_until(lambda: not leaks.describe())
    left = leaks.describe()
    # Some frameworks raise from a SIGCHLD handler when we kill their workers.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    leaks.clean_up()
    expect(gone or not left, "what is left behind", "nothing", left)


def _break_early(loader: LoaderPart, leaks: LeakDetector) -> None:
    for _ in range(3):
        for _ in loading.batches(loader, loading.build(loader, IndexDataset(200), _TWO_WORKERS)):
            leaks.observe()
            break


def _raise_in_dataset(loader: LoaderPart, leaks: LeakDetector) -> None:
    def read() -> None:
        for _ in loading.batches(
            loader, loading.build(loader, RaisingDataset(200, 5, ValueError), _TWO_WORKERS)
        ):
            leaks.observe()

    attempt(read)


def _kill_a_consumer(make_loader: Callable[[], LoaderPart]) -> None:
    """Kills a forked consumer in mid-epoch. Only that process starts the backend."""
    leaks = LeakDetector()

    def read_until_killed(loader: LoaderPart) -> int:
        readers = set()
        for count, rows in enumerate(
            loading.batches(loader, loading.build(loader, IndexDataset(200), _TWO_WORKERS))
        ):
            # A kill that races a worker's start would decide the verdict by chance.
            readers.update(rows[:, PID].tolist())
            if len(readers) == _TWO_WORKERS.workers or count == 50:
                leaks.observe()
                os.kill(os.getpid(), signal.SIGKILL)
        return 1

    def let_it_read() -> None:
        consumer.trigger()
        require(consumer.wait() < 0, "the consumer ended before it could be killed")

    consumer = SecondProcess(make_loader, read_until_killed)
    consumer.wait_until_ready()
    leaks.reset_baseline()
    _expect_nothing_left(leaks, let_it_read)
