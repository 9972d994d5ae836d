"""Records how a restart differs from an uninterrupted run, for the report's plot."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from trainconform.backend import Array, Arrays
from trainconform.comparison import (
    PlotPoint,
    Series,
    Trajectories,
    by_step,
    compared,
    counts,
    samples_and_loss,
    series,
)
from trainconform.harness.expect import same_bits
from trainconform.harness.verdict import Violation
from trainconform.scenarios import mlp
from trainconform.scenarios.training.probe import Update
from trainconform.scenarios.training.runs import Run


def _inputs(expected: list[Update], actual: list[Update]) -> Iterator[Series]:
    masks = list(dict.fromkeys(each.dropout_draws for each in expected + actual))

    def of(name: str, shows: str, values: Callable[[Update], Sequence[float]]) -> Series:
        runs = (by_step((each.done + 1, values(each)) for each in run) for run in (expected, actual))
        return series(name, shows, *runs)

    yield of("learning rate", "", lambda each: [each.learning_rate])
    yield of("loss scale", "", lambda each: [] if each.loss_scale is None else [each.loss_scale])
    yield of("dataset's random draws", "", lambda each: each.dataset_draws)
    yield of(
        "dropout's random draws",
        "a number for each distinct mask",
        lambda each: [masks.index(each.dropout_draws) + 1] if each.dropout_draws else [],
    )


@contextmanager
def plotting(restart: Run, uninterrupted: Run, *saved: int) -> Iterator[None]:
    """Attaches both runs to any violation. `saved` has the steps from which the restart may resume."""
    try:
        yield
    except Violation as violation:
        begin = restart.updates[0].done if restart.updates else None
        resumed = begin if begin is not None and (begin in saved or not saved) else max(saved, default=0)
        expected, due = _updates_to_compare(restart, uninterrupted, resumed)
        violation.trajectory = Trajectories(
            straight=_trajectory_of(uninterrupted, expected), resumed=_trajectory_of(restart, restart.updates)
        )
        samples, loss = samples_and_loss(violation.trajectory)
        steps = ([update.done + 1 for update in updates] for updates in (due, restart.updates))
        found = [counts("updates", "batches that the restart trains on", *steps), samples]
        found += _inputs(expected, restart.updates)
        found.append(_distance("weights", _weights(uninterrupted), _weights(restart)))
        found.append(_distance("averaged weights", _averages(uninterrupted), _averages(restart)))
        violation.comparison = compared("step", [*found, loss], violation.subject, resumed)
        raise


def _updates_to_compare(restart: Run, uninterrupted: Run, saved: int) -> tuple[list[Update], list[Update]]:
    """The uninterrupted run's, and those that the restart should make. A kill may cut a step short."""
    updates = uninterrupted.updates
    if not (restart.end.killed and restart.updates):
        return updates, [each for each in updates if each.done >= saved]
    last = restart.updates[-1].done
    begun = sum(each.done == last for each in restart.updates)
    until_kill = [each for each in updates if each.done < last]
    until_kill += [each for each in updates if each.done == last][:begun]
    later = [each for each in updates if each.done > last]
    return until_kill + later, [each for each in until_kill if each.done >= saved]


def _weights(run: Run) -> dict[int, Arrays]:
    at_end = {run.last_step: run.end.weights} if run.end.weights and run.updates else {}
    return {update.done: update.weights for update in run.updates} | at_end


def _averages(run: Run) -> dict[int, Arrays]:
    return {update.done: update.average or {} for update in run.updates}


def _distance(name: str, expected: Mapping[int, Arrays], actual: Mapping[int, Arrays]) -> Series:
    """The values themselves would look equal where only their last bits differ."""
    steps = sorted(expected.keys() & actual.keys())
    gaps = {step: _largest_difference(expected[step], actual[step]) for step in steps}
    zeros = {step: [0.0] for step in steps if expected[step] or actual[step]}
    return series(name, "the largest difference after the step", zeros, {step: gaps[step] for step in zeros})


def _largest_difference(expected: Arrays, actual: Arrays) -> list[float]:
    """Empty if they differ in a way that has no size, as in a shape or a NaN."""
    if same_bits(expected, actual):
        return [0.0]
    if {name: each.shape for name, each in expected.items()} != {
        name: each.shape for name, each in actual.items()
    }:
        return []
    gap = np.max(
        [np.abs(expected[name].astype(float) - actual[name].astype(float)).max() for name in expected]
    )
    return [float(gap)] if gap > 0 else []


def _trajectory_of(run: Run, updates: Sequence[Update]) -> list[PlotPoint]:
    dataset = replace(run.plan, augment=False).dataset()
    _, inputs, targets = (
        np.stack(column) for column in zip(*map(dataset.__getitem__, range(len(dataset))), strict=True)
    )
    losses = [_loss(mlp.outputs(run.plan.net, update.weights, inputs), targets) for update in updates]
    return [
        {"step": update.done + 1, "samples": update.ids, "loss": loss}
        for update, loss in zip(updates, losses, strict=True)
    ]


def _loss(outputs: Array, targets: Array) -> float | None:
    """On all samples and without dropout, so that two runs' losses differ only if their weights do."""
    loss = float(np.mean(np.square(outputs - targets)))
    return float(f"{loss:.6g}") if np.isfinite(loss) else None
