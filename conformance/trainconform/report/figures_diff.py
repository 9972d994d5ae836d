"""The ratios that moved between two benchmarks."""

from enum import StrEnum

from trainconform.errors import UsageError
from trainconform.measurement import Measurement
from trainconform.report.figures import amount, cell, setup
from trainconform.report.text import new_console, printable, show_fields
from trainconform.result import Report

# Two runs differ by more than the rounds of one, so a smaller change is taken for noise.
_LEAST_FACTOR = 1.2
# A share of the state. Memory may be 0, of which any amount is a large multiple.
_LEAST_MEMORY = 0.05


class Move(StrEnum):
    WORSE = "worse"
    LOST = "lost"
    BETTER = "better"
    NEW = "new"


def move(old: Measurement, new: Measurement) -> Move | None:
    """A ratio has moved if no round of one report is within the range of the other's, and by enough."""
    if not (old.samples and new.samples):
        return Move.LOST if old.samples else Move.NEW if new.samples else None
    low, high = sorted((old, new), key=lambda each: each.ratio)
    if max(_ratios(low)) >= min(_ratios(high)) or high.ratio < _LEAST_FACTOR * low.ratio:
        return None
    if new.name.endswith(".memory") and high.ratio - low.ratio < _LEAST_MEMORY:
        return None
    return Move.WORSE if high is new else Move.BETTER


def _ratios(measurement: Measurement) -> list[float]:
    """Each round's, over the floor of that round if it has its own."""
    samples, floors = measurement.samples, measurement.floor
    floors = floors if len(floors) == len(samples) else [measurement.floor_median] * len(samples)
    return [sample / floor for sample, floor in zip(samples, floors, strict=True)]


def _describe(measurement: Measurement) -> str:
    shown = cell(measurement)
    if shown.ratio is None:
        return f"{'failed' if shown.failed else 'not measured'}: {shown.reason}"
    return f"{shown.ratio_text}: {shown.value} ({shown.spread}), beside {shown.floor}"


def show_moves(old: Report, new: Report) -> int:
    """Print them, and return the exit status."""
    if not (old.bench and new.bench):
        raise UsageError("one report is of `trainconform bench`, and the other is not")
    if old.bench.size != new.bench.size:
        sizes = f"{amount(old.bench.size)} and {amount(new.bench.size)}"
        raise UsageError(f"ratios depend on --size, and these reports are of {sizes}")
    pairs = [(before, after) for after in new.bench.measurements if (before := old.bench.find(after.name))]
    if not any(before.samples for before, _ in pairs):
        raise UsageError("there is nothing to compare: the second report has nothing that the first measured")
    console = new_console()
    for name, report, bench in (("old", old, old.bench), ("new", new, new.bench)):
        rows = [
            (name, f"{report.backend.title}\n{setup(bench)}"),
            *(("warning", each) for each in bench.warnings),
        ]
        show_fields(console, rows)
    moves = [move(before, after) for before, after in pairs]
    for kind, style in zip(Move, ("bold red", "bold red", "green", None), strict=True):
        for before, after in (pair for pair, each in zip(pairs, moves, strict=True) if each == kind):
            console.print(printable(f"\n{kind}: {after.name}"), style=style)
            show_fields(console, [("was", _describe(before)), ("now", _describe(after))])
    for name, own, other in (("old", old.bench, new.bench), ("new", new.bench, old.bench)):
        if alone := [each.name for each in own.measurements if not other.find(each.name)]:
            console.print(f"\nnot compared, as only the {name} report has them")
            show_fields(console, [("figures", ", ".join(alone))])
    compared = sum(bool(before.samples or after.samples) for before, after in pairs)
    counts = ", ".join(f"{kind}: {moves.count(kind)}" for kind in Move)
    console.print(f"\nFigures compared: {compared}; {counts}.", style="bold")
    return int(Move.WORSE in moves or Move.LOST in moves)
