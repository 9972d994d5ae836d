"""Compares two runs step by step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Flag, auto

from trainconform.backend import NotRun
from trainconform.harness.expect import expect, expect_equal, expect_same_bits
from trainconform.harness.verdict import Violation
from trainconform.scenarios.training.plots import plotting
from trainconform.scenarios.training.probe import Update
from trainconform.scenarios.training.runs import Run


class Aspect(Flag):
    """What to compare, besides the step counts."""

    NONE = 0
    SAMPLES = auto()
    RATE = auto()
    DRAWS = auto()
    WEIGHTS = auto()
    SCALE = auto()
    AVERAGE = auto()
    ALL = SAMPLES | RATE | DRAWS | WEIGHTS | SCALE | AVERAGE


_INPUTS: list[tuple[Aspect, str, Callable[[Update], object]]] = [
    (Aspect.SAMPLES, "samples", lambda update: update.ids),
    (Aspect.RATE, "learning rate", lambda update: update.learning_rate),
    (Aspect.SCALE, "the loss scale", lambda update: update.loss_scale),
    (Aspect.DRAWS, "the dataset's random draws", lambda update: update.dataset_draws),
    (Aspect.DRAWS, "dropout's random draws", lambda update: update.dropout_draws),
]


def expect_same_trajectory(restart: Run, uninterrupted: Run, aspects: Aspect = Aspect.ALL) -> None:
    """Reports the first step that differs, and the first difference in it."""
    with plotting(restart, uninterrupted):
        _compare_trajectories(restart, uninterrupted, aspects)


def _compare_trajectories(restart: Run, uninterrupted: Run, aspects: Aspect) -> None:
    begin = restart.updates[0].done if restart.updates else 0
    remaining = [update for update in uninterrupted.updates if update.done >= begin]
    for found, expected in zip(restart.updates, remaining, strict=False):
        if found.done != expected.done:
            raise Violation(
                f"step {expected.done + 1}, the count of updates", str(expected.done), str(found.done)
            )
        if Aspect.WEIGHTS in aspects:
            expect_same_bits(found.weights, expected.weights, f"step {found.done}, weights")
        if Aspect.AVERAGE in aspects and expected.average:
            subject = f"step {found.done}, averaged weights"
            expect(found.average, subject, "the uninterrupted run's", "there are none")
            expect_same_bits(found.average or {}, expected.average, subject)
        for aspect, name, value in _INPUTS:
            if aspect in aspects:
                expect_equal(value(found), value(expected), f"step {found.done + 1}, {name}")
    if restart.end.killed or restart.end.raised:
        return
    last = uninterrupted.last_step
    if len(restart.updates) != len(remaining):
        ended = f"step {restart.last_step}" if restart.updates else "no update"
        raise Violation("the last step", f"step {last}", ended)
    if Aspect.WEIGHTS in aspects:
        expect_same_bits(restart.end.weights or {}, uninterrupted.end.weights or {}, f"step {last}, weights")


@contextmanager
def requiring_repeatable() -> Iterator[None]:
    """For a comparison of two uninterrupted runs. If they differ, the clause is `not-run`."""
    try:
        yield
    except Violation as violation:
        raise NotRun(
            f"two uninterrupted runs disagree ({violation.subject}), so nothing can be compared"
        ) from None
