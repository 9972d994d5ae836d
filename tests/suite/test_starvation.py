"""Time in which a child's workers waited for a core is not held against it."""

import itertools
import os
from pathlib import Path

import pytest

from trainconform.harness import processes, supervisor
from trainconform.harness.waiting import Countdown


def spent_countdown(seconds):
    countdown = Countdown(seconds)
    countdown._spent = seconds
    return countdown


@pytest.mark.parametrize(("wait", "still_expired"), [(0.0, True), (20.0, True), (60.0, False)])
def test_only_a_long_wait_for_a_core_puts_off_the_verdict(wait, still_expired, monkeypatch):
    monkeypatch.setattr(processes, "seconds_without_a_core", lambda _: {1: 0.0, 2: wait})
    silence = spent_countdown(100)
    supervisor._refund_starvation(silence, 1, {})
    assert silence.expired() == still_expired


def test_a_wait_is_refunded_once(monkeypatch):
    waits = itertools.count(60)
    monkeypatch.setattr(processes, "seconds_without_a_core", lambda _: {1: next(waits)})
    refunded, first, second = {}, spent_countdown(100), spent_countdown(100)
    for silence in (first, second):
        supervisor._refund_starvation(silence, 1, refunded)
    assert (first.expired(), second.expired()) == (False, True)


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="the kernel keeps no such count")
def test_the_kernel_tells_the_wait():
    assert processes.seconds_without_a_core(os.getpid())[os.getpid()] >= 0
