"""Stopping a fetch monitor: at once, for good, and whatever its handler did."""

import threading
import time

from trainconform.backend import MonitorPart, NotRun
from trainconform.clause import Level, clause
from trainconform.clauses.monitor.watching import Watch, plain_watch
from trainconform.harness.expect import brief, expect, expect_equal
from trainconform.harness.notices import Notices
from trainconform.harness.verdict import attempt, describe, messages_of, scenario, under_test
from trainconform.harness.waiting import wait_until
from trainconform.scenarios.threads import share_locks_fairly

_UPSTREAM = "Paddle, TestFetchHandler"
_MONITOR = "Paddle, FetchHandlerMonitor"
_HANDLER_FAILURE = "the suite's handler failed"


@clause(
    "monitor.silent-after-stop",
    Level.CORE,
    source=_UPSTREAM,
    cost="The handler runs on files or a model that the user has already closed.",
    cure="Check the stop flag after waiting, and join the thread in `stop()`.",
)
def silent_after_stop(monitor: MonitorPart) -> None:
    """No call starts after `stop()` returns, and the monitor's thread exits.

    `stop()` is called between two calls, and while the thread is paused on entering the handler. Locks are
    handed over fairly, so that lock starvation does not decide the verdict.
    """
    share_locks_fairly()
    watch = plain_watch(monitor, 0.3).start_as_control()
    time.sleep(0.05)
    with scenario("a period of 0.3 s; stop() between two calls"):
        with under_test("stop()"):
            watch.monitor.stop()
        stopped = time.monotonic()
        ended = wait_until(lambda: not watch.threads() or watch.calls[-1].time > stopped)
        # A native thread cannot be waited for.
        time.sleep(0.6)
        expect_equal(sum(call.time > stopped for call in watch.calls), 0, "calls after stop() returned")
        expect(ended, "the monitor's thread", "it ends", "it still runs")
    with scenario("stop() just as a call is about to begin"):
        arrived, returned = threading.Event(), threading.Event()
        overtaken: list[bool] = []

        def linger(watch: Watch) -> None:
            if not arrived.is_set():
                arrived.set()
                overtaken.append(returned.wait(0.5))

        watch = plain_watch(monitor, in_handler=linger).start_as_control()
        with under_test("stop()"):
            watch.monitor.stop()
        returned.set()
        wait_until(lambda: overtaken)
        expect(overtaken == [False], "stop()", "it waits for that call", "it returned first")


@clause(
    "monitor.stops-promptly",
    Level.STRICT,
    source=_MONITOR,
    cost="A preempted job spends its grace period waiting for the monitor.",
    cure="Wait on an event that `stop()` sets, and hold no lock while waiting.",
)
def stops_promptly(monitor: MonitorPart) -> None:
    """`stop()` does not wait for the period to end.

    With a period of 1 s, a `stop()` at 0.1 s must return before 0.9 s in one of five attempts. With a period
    of an hour, it must not hang.
    """
    plain_watch(monitor).start_as_control()
    with scenario("a period of 1 s; stop() 0.1 s after start(), five tries"):
        prompt = any(_stops_within_the_period(monitor) for _ in range(5))
        expect(prompt, "stop()", "it returns before the period is over", "it never did")
    with scenario("a period of an hour"):
        watch = plain_watch(monitor, 3600)
        watch.monitor.start()
        time.sleep(0.1)
        with under_test("stop()"):
            watch.monitor.stop()


def _stops_within_the_period(monitor: MonitorPart) -> bool:
    watch = plain_watch(monitor, 1.0)
    stopper = threading.Thread(target=watch.monitor.stop, daemon=True)
    deadline = time.monotonic() + 0.9
    watch.monitor.start()
    time.sleep(0.1)
    stopper.start()
    stopper.join(max(0.0, deadline - time.monotonic()))
    return not stopper.is_alive() and time.monotonic() < deadline


def _stop_as_control(monitor: MonitorPart) -> Watch:
    share_locks_fairly()
    watch = plain_watch(monitor).start_as_control()
    watch.monitor.stop()
    return watch


@clause(
    "monitor.handler-error",
    Level.STRICT,
    source=_MONITOR,
    cost="A bug in a logging callback hangs the job at exit, or silently ends monitoring.",
    cure="Catch and report the exception, so that the thread does not die holding a lock.",
)
def handler_error(monitor: MonitorPart) -> None:
    """An exception in the handler is reported, and `stop()` still returns.

    It may be logged, printed, issued as a warning, or raised by `stop()`.
    """

    def fail(watch: Watch) -> None:
        raise ValueError(_HANDLER_FAILURE)

    _stop_as_control(monitor)
    notices = Notices()
    watch = plain_watch(monitor, in_handler=fail).start_as_control()
    with scenario("the handler raises a ValueError; then stop()"):
        with under_test("stop()"):
            _, error = attempt(watch.monitor.stop)
        if _HANDLER_FAILURE not in messages_of(error):
            expect(error is None, "stop()", "it returns", f"it raised {describe(error) if error else ''}")
            reported = wait_until(lambda: _HANDLER_FAILURE in notices.text())
            expect(
                reported,
                "what the user is told",
                "the handler's exception",
                brief(notices.text() or "nothing"),
            )


@clause(
    "monitor.restartable",
    Level.STRICT,
    source=_MONITOR,
    cost="Cleanup code that stops twice, or a second training phase, hangs.",
    cure="Use a new thread for each start, make `stop()` idempotent, and never join the current thread.",
)
def restartable(monitor: MonitorPart) -> None:
    """Stopping twice, restarting, and stopping from inside the handler all work without hanging."""
    watch = _stop_as_control(monitor)
    if not wait_until(lambda: not watch.threads()):
        raise NotRun("the thread of a stopped monitor does not end; see monitor.silent-after-stop")
    with scenario("start, stop, stop"), under_test("the second stop()"):
        watch.monitor.stop()
    with scenario("start, stop, stop, start, stop"), under_test("starting and stopping again"):
        watch.monitor.start()
        watch.expect_more_calls(1)
        watch.monitor.stop()

    endings: list[BaseException | None] = []

    def stop(watch: Watch) -> None:
        endings.append(attempt(watch.monitor.stop)[1])

    with scenario("the handler calls stop()"):
        plain_watch(monitor, in_handler=stop).start_as_control()
        expect(wait_until(lambda: endings), "stop()", "it returns", "it hangs")
        error = endings[0]
        expect(error is None, "stop()", "it returns", f"it raised {describe(error) if error else ''}")
