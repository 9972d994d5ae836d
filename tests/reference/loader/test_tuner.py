"""The tuner's decisions, on made-up timings."""

import random
from collections import deque
from itertools import groupby

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainref.io.tuner import Timing, WorkerTuner


def machine(cpu=0.0, sleep=0.0, step=0.0, transfer=0.0, cores=4):
    """A batch needs `cpu` and `sleep` to read, `transfer` to leave a worker, and `step` to train on."""

    def timing(workers):
        reading = cpu + sleep
        if workers == 0:
            return Timing(0, reading, step, reading, sleep)
        interval = max(reading / workers, cpu / cores)
        return Timing(workers, max(transfer, interval - step), step, reading, sleep)

    return timing


def choices(tuner, timing):
    made = [tuner.workers]
    while not tuner.done:
        tuner.record(timing(tuner.workers))
        made.append(tuner.workers)
    return made


@pytest.mark.parametrize("start", [0, 1, 2, 8])
@pytest.mark.parametrize(
    ("timing", "best"),
    [
        (machine(sleep=0.02, step=0.02 / 32), 32),
        (machine(sleep=0.02, step=0.0025), 8),
        (machine(cpu=0.02), 4),
        (machine(cpu=0.02, step=0.05), 1),
        (machine(cpu=0.0001, step=0.001, transfer=0.0005), 0),
    ],
    ids=["waits, short step", "waits, long step", "computes", "slow step", "trivial"],
)
def test_finds_the_least_count_that_is_fastest(start, timing, best):
    assert choices(WorkerTuner(start, steps=500, cores=4), timing)[-1] == best


def with_lag(timing, prefetch=2):
    """Batches arrive in the order in which they were asked for, so the first are of the earlier count."""
    asked = deque()

    def lagging(workers):
        asked.extend([workers] * (max(1, prefetch * workers) - len(asked)))
        return timing(asked.popleft())

    return lagging


@pytest.mark.parametrize(
    ("steps", "counts"), [(500, [0, 4, 16, 64]), (200, [0, 4, 16, 24]), (5000, [0, 4, 16, 64, 128])]
)
def test_a_waiting_dataset_gets_as_many_as_there_are_steps_to_try(steps, counts):
    made = choices(WorkerTuner(0, steps, cores=4), with_lag(machine(sleep=0.08)))
    assert [count for count, _ in groupby(made)] == counts


def server(connections, collapses=False):
    """It serves this many reads at once. Others queue, and may slow all of them down."""

    def timing(workers):
        return machine(sleep=0.08 * max(1, workers / connections) ** (3 if collapses else 1))(workers)

    return with_lag(timing)


@pytest.mark.parametrize(
    ("connections", "collapses", "best"), [(4, False, 4), (7, False, 8), (20, False, 32), (8, True, 8)]
)
def test_a_long_step_past_what_a_server_can_take_is_taken_back(connections, collapses, best):
    assert choices(WorkerTuner(0, steps=500, cores=4), server(connections, collapses))[-1] == best


@pytest.mark.parametrize(("start", "affordable", "most"), [(0, 0, 0), (0, 1, 1), (0, 11, 11), (6, 2, 6)])
def test_no_more_are_added_than_are_affordable(start, affordable, most):
    made = choices(WorkerTuner(start, 500, cores=4, affordable=lambda: affordable), machine(sleep=0.02))
    assert max(made) == made[-1] == most


def test_a_computing_dataset_is_not_tried_past_the_cores():
    assert max(choices(WorkerTuner(0, steps=500, cores=6), machine(cpu=0.02, cores=6))) == 6


def test_a_slow_dataset_is_not_tried_far_below_the_best_count():
    assert min(choices(WorkerTuner(8, steps=500, cores=16), machine(cpu=0.02, cores=16))) == 8


@pytest.mark.parametrize("slowed", [{2}, {4}, {2, 4}, {0, 4}])
def test_cores_that_halve_their_speed_during_some_trials_hide_no_gain(slowed):
    def timing(workers):
        return machine(cpu=0.04 if workers in slowed else 0.02)(workers)

    assert choices(WorkerTuner(0, steps=500, cores=4), timing)[-1] == 4


def test_workers_that_slow_each_other_down_are_not_kept():
    def timing(workers):
        return machine(cpu=0.02 * max(1, workers) ** 1.5)(workers)

    assert choices(WorkerTuner(0, steps=500, cores=4), timing)[-1] == 0


def test_a_rare_long_step_changes_nothing():
    plain = machine(cpu=0.02)
    steps = iter(range(500))

    def with_evaluations(workers):
        return plain(workers)._replace(consumed=5.0 * (next(steps) % 13 == 0))

    assert choices(WorkerTuner(0, steps=500, cores=4), with_evaluations)[-1] == 4


def test_batches_asked_for_under_another_count_are_no_evidence():
    tuner = WorkerTuner(2, steps=50, cores=4)
    assert set(choices(tuner, lambda workers: machine(cpu=0.02)(1))) == {2}


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 4), st.integers(1, 200), st.integers(1, 8), st.integers())
def test_under_any_noise_a_waiting_dataset_keeps_a_worker_and_the_bounds_hold(start, steps, cores, seed):
    noise = random.Random(seed)

    def timing(workers):
        return Timing(workers, noise.random() * (1 + workers), noise.random(), 0.01 + noise.random(), 0.01)

    made = choices(WorkerTuner(start, steps, cores, high=6), timing)
    assert len(made) - 1 <= steps
    assert 0 not in made[min(steps, 10) :]
    assert max(made) <= 6


def test_the_lower_bound_holds():
    assert min(choices(WorkerTuner(4, steps=500, cores=4, low=1), machine(transfer=0.001))) == 1
