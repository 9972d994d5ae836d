"""Fetch monitors: what the handler gets, and when."""

import functools
import time
from collections.abc import Mapping

import numpy as np

from trainconform.backend import Array, Arrays, MonitorPart, NotRun
from trainconform.clause import Level, clause
from trainconform.clauses.monitor.probe import HandlerCall, MonitorProbe, simple_probe
from trainconform.clauses.monitor.scheduling import interleave_finely
from trainconform.harness import waiting
from trainconform.harness.expect import brief, expect, expect_equal, expect_same_bits
from trainconform.harness.notices import Notices, news
from trainconform.harness.remote import Remote
from trainconform.harness.verdict import scenario, under_test
from trainconform.harness.waiting import Deadline

_UPSTREAM = "Paddle, TestFetchHandler"
_MONITOR = "Paddle, FetchHandlerMonitor"


def _table(first: int) -> Array:
    return np.arange(first, first + 6, dtype=np.float32).reshape(2, 3)


def _expect_values(call: HandlerCall, expected: Mapping[str, object], subject: str) -> None:
    expect_equal(sorted(call.values), sorted(expected), "keys that the handler gets")
    nones = [sorted(key for key in values if values[key] is None) for values in (call.values, expected)]
    expect_equal(nones[0], nones[1], "keys whose value is None")
    arrays: Arrays = {key: np.asarray(value) for key, value in expected.items() if value is not None}
    expect_same_bits({key: call.values[key] for key in arrays}, arrays, subject)


@clause(
    "monitor.periodic",
    Level.CORE,
    source=_UPSTREAM,
    cost="Monitoring stops after one call, or slows training down.",
    cure="Wait a full period between calls, even if the period is under a second.",
)
def periodic(monitor: MonitorPart) -> None:
    """The handler is called repeatedly, at most once per period.

    With a period of 0.2 s, call n must come at least n - 1 periods after the start. It may be late.
    """
    period = 0.2
    probe = simple_probe(monitor, period)
    began = time.monotonic()
    probe.start_as_control()
    with scenario(f"a period of {period} s"):
        probe.expect_more_calls(4)
        for periods, call in enumerate(probe.calls[:5]):
            elapsed, earliest = call.time - began, periods * period
            on_time = elapsed >= 0.95 * earliest
            expect(on_time, f"time of call {periods + 1}", f"{earliest:.1f} s or later", f"{elapsed:.3f} s")


@clause(
    "monitor.current-values",
    Level.CORE,
    source=_UPSTREAM,
    cost="The handler logs stale values, or accidentally modifies the model.",
    cure="Look up each variable at each call, and pass copies.",
)
def current_values(monitor: MonitorPart) -> None:
    """The handler gets exactly the requested keys, with copies of the variables' current values.

    A variable is overwritten, and the arrays passed to the handler are kept and modified.
    """
    for name, first in [("a", 0), ("b", 10), ("unwatched", 20)]:
        monitor.set(name, _table(first))
    probe = MonitorProbe(monitor, {"first": "a", "second": "b"}).start_as_control()
    kept, expected = probe.calls[0], {"first": _table(0), "second": _table(10)}
    with scenario("two of three variables are watched"):
        _expect_values(kept, expected, "values")
    with scenario("a variable is overwritten while the handler keeps an earlier array"):
        monitor.set("a", _table(30))
        # The current call may have fetched its values already.
        probe.expect_more_calls(2)
        _expect_values(probe.calls[-1], expected | {"first": _table(30)}, "values in a later call")
        expect_same_bits({"first": np.asarray(kept.given["first"])}, {"first": _table(0)}, "the kept array")
    with scenario("the handler writes to an array that it got"):
        given = np.asarray(probe.calls[-1].given["second"])
        if given.flags.writeable:
            given[...] = -1
            probe.expect_more_calls(2)
            _expect_values(probe.calls[-1], expected | {"first": _table(30)}, "values in a later call")


@clause(
    "monitor.missing-variable",
    Level.CORE,
    source=_UPSTREAM,
    cost="One wrong name ends all monitoring, or goes unnoticed.",
    cure="Give None for that key alone, and warn.",
)
def missing_variable(monitor: Remote[MonitorPart]) -> None:
    """A variable that is None or missing gives None and a warning, and the others still arrive.

    Any output that does not also appear when both variables exist counts as a warning.
    """
    usual_output = monitor.call(_output_with_both)
    for name, kind in [(None, "None"), ("b", "a variable that was never set")]:
        with scenario(f"one of two entries is {kind}"):
            output = monitor.call(_output_with_missing, name)
            expect(news(output, usual_output), "what the user is told", "a warning", "nothing")


def _start_under_test(monitor: MonitorPart, variables: Mapping[str, str | None]) -> MonitorProbe:
    with under_test("starting the monitor"):
        probe = MonitorProbe(monitor, variables)
        probe.monitor.start()
    probe.expect_calls(1)
    return probe


def _output_with_both(monitor: MonitorPart) -> str:
    monitor.set("a", _table(0))
    monitor.set("b", _table(0))
    notices = Notices()
    MonitorProbe(monitor, {"other": "b", "good": "a"}).start_as_control()
    return notices.text()


def _output_with_missing(monitor: MonitorPart, name: str | None) -> str:
    monitor.set("a", _table(0))
    notices = Notices()
    probe = _start_under_test(monitor, {"other": name, "good": "a"})
    _expect_values(probe.calls[0], {"other": None, "good": _table(0)}, "values")
    probe.expect_more_calls(1)
    return notices.text()


@clause(
    "monitor.aliased-keys",
    Level.STRICT,
    source=_MONITOR,
    cost="The handler gets a `KeyError` for a key that it requested.",
    cure="Iterate over the keys instead of inverting the mapping.",
)
def aliased_keys(monitor: MonitorPart) -> None:
    """Two keys that name the same variable both reach the handler."""
    simple_probe(monitor).start_as_control()
    monitor.set("a", _table(0))
    with scenario("the keys `first` and `second` name one variable"):
        probe = _start_under_test(monitor, {"first": "a", "second": "a"})
        _expect_values(probe.calls[0], {"first": _table(0), "second": _table(0)}, "values")


@clause(
    "monitor.consistent-step",
    Level.STRICT,
    source=_MONITOR,
    cost="The handler logs or saves a model that never existed.",
    cure="Copy all values between two steps, or under a lock that each step takes.",
)
def consistent_step(monitor: MonitorPart) -> None:
    """All values in one call come from the same training step.

    Each step adds 1 to eight variables, while the monitor's thread is forced to pause after each native call.
    Five calls at different steps are checked.
    """
    first = {f"v{index}": np.zeros(256, np.float32) for index in range(8)}
    interleave_finely()
    probe = MonitorProbe(monitor, {name: name for name in first})
    start_once = functools.cache(probe.monitor.start)
    deadline = Deadline(3 * waiting.hang_timeout)
    seen: set[tuple[int, ...]] = set()

    def keep_going() -> bool:
        start_once()
        while probe.calls:
            values = list(probe.calls.pop().values.values())
            if values and all(value is not None for value in values):
                seen.add(tuple(np.unique(np.concatenate(values)).astype(int).tolist()))
        return len(seen) < 5 and not deadline.expired()

    monitor.count(first, keep_going)
    with scenario("each step adds 1 to eight variables"):
        for steps in sorted(seen):
            expect(len(steps) == 1, "steps that one call's values come from", "one", brief(list(steps)))
    if len(seen) < 5:
        raise NotRun("the handler did not see five different steps; see monitor.current-values")
