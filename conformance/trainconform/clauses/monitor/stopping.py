"""Stopping a fetch monitor: promptly, completely, and even after its handler failed."""

import threading
import time

from trainconform.backend import MonitorPart, NotRun
from trainconform.clause import Level, clause
from trainconform.clauses.monitor.probe import MonitorProbe, simple_probe
from trainconform.clauses.monitor.scheduling import share_locks_fairly
from trainconform.harness.expect import brief, expect, expect_equal
from trainconform.harness.notices import Notices
from trainconform.harness.verdict import attempt, describe, messages_of, scenario, under_test
from trainconform.harness.waiting import wait_until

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
    probe = simple_probe(monitor, 0.3).start_as_control()
    time.sleep(0.05)
    with scenario("a period of 0.3 s; stop() between two calls"):
        with under_test("stop()"):
            probe.monitor.stop()
        stopped = time.monotonic()
        ended = wait_until(lambda: not probe.threads() or probe.calls[-1].time > stopped)
        # A native thread cannot be waited for.
        time.sleep(0.6)
        expect_equal(sum(call.time > stopped for call in probe.calls), 0, "calls after stop() returned")
        expect(ended, "the monitor's thread", "it ends", "it still runs")
    with scenario("stop() just as a call is about to begin"):
        arrived, returned = threading.Event(), threading.Event()
        overtaken: list[bool] = []

        def pause_first_call(probe: MonitorProbe) -> None:
            if not arrived.is_set():
                arrived.set()
                overtaken.append(returned.wait(0.5))

        probe = simple_probe(monitor, in_handler=pause_first_call).start_as_control()
        with under_test("stop()"):
            probe.monitor.stop()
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
    simple_probe(monitor).start_as_control()
    with scenario("a period of 1 s; stop() 0.1 s after start(), five tries"):
        prompt = any(_stops_within_the_period(monitor) for _ in range(5))
        expect(prompt, "stop()", "it returns before the period is over", "it never did")
    with scenario("a period of an hour"):
        probe = simple_probe(monitor, 3600)
        probe.monitor.start()
        time.sleep(0.1)
        with under_test("stop()"):
            probe.monitor.stop()


def _stops_within_the_period(monitor: MonitorPart) -> bool:
    probe = simple_probe(monitor, 1.0)
    stopper = threading.Thread(target=probe.monitor.stop, daemon=True)
    deadline = time.monotonic() + 0.9
    probe.monitor.start()
    time.sleep(0.1)
    stopper.start()
    stopper.join(max(0.0, deadline - time.monotonic()))
    return not stopper.is_alive() and time.monotonic() < deadline


def _stop_as_control(monitor: MonitorPart) -> MonitorProbe:
    share_locks_fairly()
    probe = simple_probe(monitor).start_as_control()
    probe.monitor.stop()
    return probe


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

    def fail(probe: MonitorProbe) -> None:
        raise ValueError(_HANDLER_FAILURE)

    _stop_as_control(monitor)
    notices = Notices()
    probe = simple_probe(monitor, in_handler=fail).start_as_control()
    with scenario("the handler raises a ValueError; then stop()"):
        with under_test("stop()"):
            _, error = attempt(probe.monitor.stop)
        if _HANDLER_FAILURE not in messages_of(error):
            expect(error is None, "stop()", "it returns", f"it raised {describe(error) if error else ''}")
            reported = wait_until(lambda: _HANDLER_FAILURE in notices.text())
            actual = brief(notices.text() or "nothing")
            expect(reported, "what the user is told", "the handler's exception", actual)


@clause(
    "monitor.restartable",
    Level.STRICT,
    source=_MONITOR,
    cost="Cleanup code that stops twice, or a second training phase, hangs.",
    cure="Use a new thread for each start, make `stop()` idempotent, and never join the current thread.",
)
def restartable(monitor: MonitorPart) -> None:
    """Stopping twice, restarting, and stopping from inside the handler all work without hanging."""
    probe = _stop_as_control(monitor)
    if not wait_until(lambda: not probe.threads()):
        raise NotRun("the thread of a stopped monitor does not end; see monitor.silent-after-stop")
    with scenario("start, stop, stop"), under_test("the second stop()"):
        probe.monitor.stop()
    with scenario("start, stop, stop, start, stop"), under_test("starting and stopping again"):
        probe.monitor.start()
        probe.expect_more_calls(1)
        probe.monitor.stop()

    endings: list[BaseException | None] = []

    def stop(probe: MonitorProbe) -> None:
        endings.append(attempt(probe.monitor.stop)[1])

    with scenario("the handler calls stop()"):
        simple_probe(monitor, in_handler=stop).start_as_control()
        expect(wait_until(lambda: endings), "stop()", "it returns", "it hangs")
        error = endings[0]
        expect(error is None, "stop()", "it returns", f"it raised {describe(error) if error else ''}")
