"""Lays out a violation's plot: a panel for each series in which expected and actual differ."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trainconform.comparison import Comparison, Point, Series, compared, differs, samples_and_loss
from trainconform.result import Result

LEFT, RIGHT, TOP, BOTTOM = 58, 354, 4, 100
_INSIDE = (BOTTOM - 12, TOP + 7)
_MOST_TICKS = 12
_VALUES_SHOWN = 12

Scale = Callable[[float], float]
Marks = list[tuple[float, float]]


@dataclass(frozen=True)
class Panel:
    name: str
    shows: str
    expected: Marks
    same: Marks
    different: Marks
    flagged: list[float]
    """The x of each position that differs, since a difference may be too small to see."""
    high: str
    low: str
    reading: str
    """The values at the marked position, or at the panel's own first difference."""


@dataclass(frozen=True)
class Plot:
    axis: str
    first: str
    band: tuple[float, float]
    """The x and the width of the marked position."""
    restart: float | None
    ticks: list[tuple[float, str]]
    panels: list[Panel]
    """Those that differ at the marked position."""
    others: list[Panel]
    equal: list[str]


def lay_out(result: Result) -> Plot | None:
    """None if nothing that the result recorded differs, since equal curves would belie its text."""
    comparison = result.comparison or _from_trajectories(result)
    if comparison is None or (first := comparison["first"]) is None:
        return None
    unequal = [each for each in comparison["series"] if any(map(differs, each["points"]))]
    marked = [each for each in unequal if any(at["at"] == first and differs(at) for at in each["points"])]
    if not marked:
        return None
    positions = [point["at"] for each in unequal for point in each["points"]]
    start, end = math.floor(min(positions)), math.ceil(max(positions))
    x_of, axis = _scale((start - 0.5, end + 0.5), (LEFT, RIGHT)), comparison["axis"]
    restart, stride = comparison["restart"], -(-(end - start + 1) // _MOST_TICKS)
    return Plot(
        axis=axis,
        first=f"{axis} {first:g}",
        band=(x_of(first - 0.5), round(x_of(first + 0.5) - x_of(first - 0.5), 1)),
        restart=x_of(restart + 0.5) if restart is not None and start - 1 <= restart <= end else None,
        ticks=[(x_of(at), f"{at:g}") for at in range(start, end + 1, stride)],
        panels=[_panel(each, x_of, axis, first) for each in marked],
        others=[_panel(each, x_of, axis, first) for each in unequal if each not in marked],
        equal=[each["name"] for each in comparison["series"] if each not in unequal and _was_compared(each)],
    )


def _from_trajectories(result: Result) -> Comparison | None:
    """A report need not have a `comparison`."""
    if not (result.course and (resumed := result.course["resumed"])):
        return None
    return compared("step", samples_and_loss(result.course), result.subject, resumed[0]["step"] - 1)


def _was_compared(series: Series) -> bool:
    return any(point["expected"] and point["actual"] for point in series["points"])


def _panel(series: Series, x_of: Scale, axis: str, first: float) -> Panel:
    points = series["points"]
    unequal = [point for point in points if differs(point)]
    read = next((point for point in unequal if point["at"] == first), unequal[0])
    values = [value for point in points for value in (point["expected"] or []) + (point["actual"] or [])]
    low, high = min(values), max(values)
    # A gap that grows would hide its own beginning.
    is_log = low == 0 and read["expected"] == [0] and 0 < 10 * max(read["actual"] or [0]) < high
    y_of = _log_scale(values) if is_log else _scale((low, high), _INSIDE)

    def marks(at: float, found: Sequence[float] | None) -> Marks:
        row = found or []
        return [(x_of(at + 0.8 * ((n + 0.5) / len(row) - 0.5)), y_of(value)) for n, value in enumerate(row)]

    return Panel(
        name=series["name"],
        shows=", ".join(filter(None, [series["shows"], "on a log scale" if is_log else ""])),
        expected=[mark for point in points for mark in marks(point["at"], point["expected"])],
        same=[mark for point in points if not differs(point) for mark in marks(point["at"], point["actual"])],
        different=[mark for point in unequal for mark in marks(point["at"], point["actual"])],
        flagged=[x_of(point["at"]) for point in unequal],
        high=_number(high, 3),
        low=_number(low, 3),
        reading=_reading(read, points, axis),
    )


def _reading(point: Point, points: Sequence[Point], axis: str) -> str:
    expected, actual = point["expected"] or [], point["actual"] or []
    digits = 6 if _listed(expected, 6) != _listed(actual, 6) else 17
    text = (
        f"At {axis} {point['at']:g}: expected {_listed(expected, digits)}; actual {_listed(actual, digits)}"
    )
    twins = [each["at"] for each in points if actual and each["expected"] == actual]
    return f"{text}, as expected at {axis} {twins[0]:g}." if len(twins) == 1 else f"{text}."


def _listed(values: Sequence[float], digits: int) -> str:
    more = ["..."] if len(values) > _VALUES_SHOWN else []
    return ", ".join([_number(each, digits) for each in values[:_VALUES_SHOWN]] + more) or "no number"


def _number(value: float, digits: int) -> str:
    return f"{value:.0f}" if value == int(value) and abs(value) < 1e7 else f"{value:.{digits}g}"


def _log_scale(values: Sequence[float]) -> Scale:
    """Zero stands apart, below the smallest value."""
    logs = [math.log10(value) for value in values if value]
    zero = min(logs) - (max(logs) - min(logs)) / 3
    scale = _scale((zero, max(logs)), _INSIDE)
    return lambda value: scale(math.log10(value) if value else zero)


def _scale(source: tuple[float, float], target: tuple[float, float]) -> Scale:
    def scaled(value: float) -> float:
        share = (value - source[0]) / (source[1] - source[0]) if source[0] != source[1] else 0.5
        return round(target[0] + share * (target[1] - target[0]), 1)

    return scaled
