"""Fetch monitors: what the handler gets, and when."""

import functools
import time
from collections.abc import Mapping

import numpy as np

from trainconform.backend import Array, Arrays, MonitorPart, NotRun
from trainconform.clause import Level, clause
from trainconform.clauses.monitor.watching import HandlerCall, Watch, plain_watch
from trainconform.harness import waiting
from trainconform.harness.expect import brief, expect, expect_equal, expect_same_bits
from trainconform.harness.notices import Notices, news
from trainconform.harness.remote import Remote
from trainconform.harness.verdict import scenario, under_test
from trainconform.harness.waiting import Deadline
from trainconform.scenarios.threads import interleave_finely

_UPSTREAM = "Paddle, TestFetchHandler"
_MONITOR = "Paddle, FetchHandlerMonitor"


def _table(first: int) -> Array:
    return np.arange(first, first + 6, dtype=np.float32).reshape(2, 3)


def _expect_values(call: HandlerCall, due: Mapping[str, object], subject: str) -> None:
    expect_equal(sorted(call.values), sorted(due), "keys that the handler gets")
    nones = [sorted(key for key in values if values[key] is None) for values in (call.values, due)]
    expect_equal(nones[0], nones[1], "keys whose value is None")
    arrays: Arrays = {key: np.asarray(value) for key, value in due.items() if value is not None}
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
    watch = plain_watch(monitor, period)
    began = time.monotonic()
    watch.start_as_control()
    with scenario(f"a period of {period} s"):
        watch.expect_more_calls(4)
        for periods, call in enumerate(watch.calls[:5]):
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
    watch = Watch(monitor, {"first": "a", "second": "b"}).start_as_control()
    kept, due = watch.calls[0], {"first": _table(0), "second": _table(10)}
    with scenario("two of three variables are watched"):
        _expect_values(kept, due, "values")
    with scenario("a variable is overwritten while the handler keeps an earlier array"):
        monitor.set("a", _table(30))
        # The call under way may have fetched already.
        watch.expect_more_calls(2)
        _expect_values(watch.calls[-1], due | {"first": _table(30)}, "values in a later call")
        expect_same_bits({"first": np.asarray(kept.given["first"])}, {"first": _table(0)}, "the kept array")
    with scenario("the handler writes to an array that it got"):
        given = np.asarray(watch.calls[-1].given["second"])
        if given.flags.writeable:
            given[...] = -1
            watch.expect_more_calls(2)
            _expect_values(watch.calls[-1], due | {"first": _table(30)}, "values in a later call")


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
    usually_said = monitor.call(_watch_both)
    for name, kind in [(None, "None"), ("b", "a variable that was never set")]:
        with scenario(f"one of two entries is {kind}"):
            said = monitor.call(_watch_missing, name)
            expect(news(said, usually_said), "what the user is told", "a warning", "nothing")


def _watch_both(monitor: MonitorPart) -> str:
    monitor.set("a", _table(0))
    monitor.set("b", _table(0))
    notices = Notices()
    Watch(monitor, {"other": "b", "good": "a"}).start_as_control()
    return notices.text()


def _watch_missing(monitor: MonitorPart, name: str | None) -> str:
    monitor.set("a", _table(0))
    notices = Notices()
    with under_test("starting the monitor"):
        watch = Watch(monitor, {"other": name, "good": "a"})
        watch.monitor.start()
    watch.expect_a_call()
    _expect_values(watch.calls[0], {"other": None, "good": _table(0)}, "values")
    watch.expect_more_calls(1)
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
    plain_watch(monitor).start_as_control()
    monitor.set("a", _table(0))
    with scenario("the keys `first` and `second` name one variable"):
        with under_test("starting the monitor"):
            watch = Watch(monitor, {"first": "a", "second": "a"})
            watch.monitor.start()
        watch.expect_a_call()
        _expect_values(watch.calls[0], {"first": _table(0), "second": _table(0)}, "values")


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
    watch = Watch(monitor, {name: name for name in first})
    start_once = functools.cache(watch.monitor.start)
    deadline = Deadline(3 * waiting.hang_timeout)
    seen: set[tuple[int, ...]] = set()

    def keep_going() -> bool:
        start_once()
        while watch.calls:
            values = list(watch.calls.pop().values.values())
            if values and all(value is not None for value in values):
                seen.add(tuple(np.unique(np.concatenate(values)).astype(int).tolist()))
        return len(seen) < 5 and not deadline.expired()

    monitor.count(first, keep_going)
    with scenario("each step adds 1 to eight variables"):
        for steps in sorted(seen):
            expect(len(steps) == 1, "steps that one call's values come from", "one", brief(list(steps)))
    if len(seen) < 5:
        raise NotRun("the handler did not see five different steps; see monitor.current-values")
