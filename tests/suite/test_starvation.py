"""Time in which a child, a rank or a worker waited for a core is not held against it."""

import os
import time
from pathlib import Path

import pytest

from trainconform.harness import waiting
from trainconform.harness.processes import Fork
from verdicts import judge_all


def seconds_to_expiry(monkeypatch, wait_at):
    """Of a deadline of 100 s on a made-up clock, where a descendant has waited `wait_at(now)` in all."""
    now = 0.0
    monkeypatch.setattr(waiting, "run_queue_waits", lambda: {1: 0.0, 2: wait_at(now)})
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: now)
        deadline = waiting.Deadline(100)
        while not deadline.expired():
            now += waiting.TICK
    return round(now)


@pytest.mark.parametrize(
    ("wait_at", "expiry"),
    [
        pytest.param(lambda now: 0, 100, id="no load"),
        pytest.param(lambda now: 500, 100, id="load before the deadline began"),
        pytest.param(lambda now: min(now, 20), 100, id="a short wait"),
        pytest.param(lambda now: min(now, 61), 160, id="a long wait, refunded once"),
        pytest.param(lambda now: now * 0.4, 140, id="a loop that spins on a shared core"),
    ],
)
def test_only_a_long_wait_for_a_core_puts_off_the_deadline(wait_at, expiry, monkeypatch):
    assert seconds_to_expiry(monkeypatch, wait_at) == expiry


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="the kernel keeps no such count")
def test_the_kernel_tells_the_wait():
    process = Fork(lambda: time.sleep(60))
    try:
        waits = waiting.run_queue_waits()
    finally:
        process.kill()
    assert waits[process.pid] >= 0
    assert os.getpid() not in waits


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "outcome"), [("StarvedRanks", "pass"), ("SleepingRanks", "timeout")])
def test_ranks_that_wait_for_a_core_do_not_time_out(backend, outcome, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    (result,) = judge_all(f"odd_ranks:{backend}", "parallel.ranks-start-equal", patience=0.5)
    assert result.outcome == outcome, result.message
