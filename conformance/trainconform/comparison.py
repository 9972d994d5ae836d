"""What was expected beside what happened, step by step: the data of a violation's plot."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, TypedDict

import msgspec

_LARGEST = 1e300
Finite = Annotated[float, msgspec.Meta(gt=-_LARGEST, lt=_LARGEST)]
Values = Mapping[int, Sequence[float]] | Mapping[float, Sequence[float]]


class PlotPoint(TypedDict):
    step: Finite
    samples: Sequence[Finite]
    loss: Finite | None


class Trajectories(TypedDict):
    """The steps of an uninterrupted run and a resumed one. The report's format fixes the keys."""

    straight: list[PlotPoint]
    resumed: list[PlotPoint]


class Point(TypedDict):
    at: Finite
    expected: list[Finite] | None
    actual: list[Finite] | None
    """Either is None where that run has nothing to compare, as before a restart."""


class Series(TypedDict):
    name: str
    shows: str
    points: list[Point]


class Comparison(TypedDict):
    axis: str
    """What a point's `at` counts."""
    restart: Finite | None
    """The last position before the restart."""
    first: Finite | None
    """Where what the clause checks first differs."""
    series: list[Series]


def series(name: str, shows: str, expected: Values, actual: Values) -> Series:
    def drawable(values: Values) -> dict[float, list[float]]:
        return {at: [each for each in found if abs(each) < _LARGEST] for at, found in values.items()}

    wanted, found = drawable(expected), drawable(actual)
    points = [Point(at=at, expected=wanted.get(at), actual=found.get(at)) for at in sorted(wanted | found)]
    return Series(name=name, shows=shows, points=points)


def counts(name: str, shows: str, expected: Iterable[int], actual: Iterable[int]) -> Series:
    """How often each position occurs."""
    wanted, found = Counter(expected), Counter(actual)
    positions = wanted + found
    return series(name, shows, {at: [wanted[at]] for at in positions}, {at: [found[at]] for at in positions})


def differs(point: Point) -> bool:
    return None not in (point["expected"], point["actual"]) and point["expected"] != point["actual"]


def compared(
    axis: str, found: Iterable[Series], subject: str = "", restart: float | None = None
) -> Comparison:
    """A violation's subject may begin with the step, and name the series, which then comes first."""
    ordered = sorted(found, key=lambda each: -len(each["name"]) if each["name"] in subject else 0)
    first = next((point["at"] for each in ordered for point in each["points"] if differs(point)), None)
    if named := re.match(r"step (\d{1,9}),", subject):
        first = int(named[1])
    return Comparison(axis=axis, restart=restart, first=first, series=ordered)


def samples_and_loss(trajectories: Trajectories) -> list[Series]:
    def samples(run: list[PlotPoint]) -> Values:
        return by_step((point["step"], point["samples"]) for point in run)

    def losses(run: list[PlotPoint]) -> Values:
        return {point["step"]: [] if point["loss"] is None else [point["loss"]] for point in run}

    runs = trajectories["straight"], trajectories["resumed"]
    return [
        series("samples", "their ids, in the order of use", *map(samples, runs)),
        series("loss", "on all samples, as the step begins", *map(losses, runs)),
    ]


def by_step(entries: Iterable[tuple[float, Sequence[float]]]) -> dict[float, list[float]]:
    """With gradient accumulation, a step has several entries."""
    joined: dict[float, list[float]] = {}
    for step, values in entries:
        joined.setdefault(step, []).extend(values)
    return joined
