"""A benchmark's figures as rows of text, which the terminal, the page and Markdown all show."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trainconform.measurement import Bench, Measurement
from trainconform.result import Report

LEGEND = (
    "Each figure is the median of the rounds, with their range. "
    "The ratio is its cost over the floor's, so less is better."
)


def _digits(value: float) -> str:
    """Three significant digits, and never an exponent."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.{max(0, 2 - math.floor(math.log10(rounded)))}f}" if rounded else "0"


def duration(seconds: float) -> str:
    units = (("h", 3600, 7200), ("min", 60, 120), ("s", 1, 0.9995), ("ms", 1e-3, 0.9995e-3), ("µs", 1e-6, 0))
    unit, scale = next((unit, scale) for unit, scale, least in units if seconds >= least)
    return f"{_digits(seconds / scale)} {unit}"


def amount(size: float) -> str:
    if size < 2**20:
        return f"{size / 2**20:.1f} MiB".replace("0.0", "0")
    unit, scale = ("GiB", 2**30) if size >= 2**30 else ("MiB", 2**20)
    return f"{_digits(size / scale)} {unit}"


def _rate(seconds: float) -> str:
    return f"{_digits(1 / max(seconds, 1e-30))} rows/s"


@dataclass(frozen=True)
class Kind:
    title: str
    meaning: str
    floor: str
    show: Callable[[float], str] = duration


_WRITE, _STATE, _ROWS = "a plain write and fsync", "the state's size", "a bare loop over the dataset"
KINDS = {
    "save.blocked": Kind("Save: training blocked", "How long training stands still for one save.", _WRITE),
    "save.durable": Kind(
        "Save: until durable", "From a save's start until its files are on the disk, after an fsync.", _WRITE
    ),
    "save.memory": Kind(
        "Save: extra memory", "The peak during a save, over that before it, in all processes.", _STATE, amount
    ),
    "background.blocked": Kind(
        "Background save: training blocked",
        "How long training stands still to hand a save to the background.",
        "a copy in memory",
    ),
    "background.durable": Kind(
        "Background save: until durable", "From the save's start until its files are on the disk.", _WRITE
    ),
    "background.memory": Kind(
        "Background save: extra memory",
        "The peak until the save is written, in all processes.",
        _STATE,
        amount,
    ),
    "restart": Kind(
        "Restart to first step",
        "To build and restore the job, with the checkpoint out of the page cache. Imports are not counted.",
        "a plain read from the disk",
    ),
    "loader.serial": Kind("Loader: no workers", "Rows read in the training process.", _ROWS, _rate),
    "loader.workers": Kind("Loader: 2 workers", "The same rows, from two workers.", _ROWS, _rate),
    "loader.tuned": Kind("Loader: tuned", "The same rows, once the loader has tuned itself.", _ROWS, _rate),
    "step": Kind(
        "Training step",
        "One step of a tiny model, which is nearly all the loop's and the framework's overhead.",
        "the same step in a bare NumPy loop",
    ),
}


@dataclass(frozen=True)
class Cell:
    """One backend's figure. If it has none, `ratio` is None and only `reason` and `failed` are set."""

    value: str = ""
    spread: str = ""
    floor: str = ""
    ratio_text: str = ""
    ratio: float | None = None
    note: str = ""
    reason: str = ""
    failed: bool = False


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    meaning: str
    floor: str
    """What the floor is, in words."""
    cells: list[Cell]


@dataclass(frozen=True)
class Column:
    report: Report
    setup: str
    """The size, the filesystem and the machine."""
    intervals: list[str]
    """The best save interval, for each way of saving that was measured."""
    warnings: list[str]


@dataclass(frozen=True)
class Figures:
    columns: list[Column]
    rows: list[Row]
    notes: list[str]
    """How to read the table, and whether its columns can be compared."""


def figures(reports: Sequence[Report]) -> Figures:
    """A column for each report that has a benchmark. With none, all three lists are empty."""
    benches = [(report, report.bench) for report in reports if report.bench]
    columns = [Column(report, setup(bench), _intervals(bench), bench.warnings) for report, bench in benches]
    found = dict.fromkeys(each.name for _, bench in benches for each in bench.measurements)
    rows = []
    for name in dict.fromkeys([*(name for name in KINDS if name in found), *found]):
        kind = KINDS.get(name)
        cells = [cell(bench.find(name)) for _, bench in benches]
        rows.append(Row(name, *((kind.title, kind.meaning, kind.floor) if kind else (name, "", "")), cells))
    notes = [LEGEND] if columns else []
    if len({column.setup for column in columns}) > 1:
        notes.append("The size, the filesystem or the machine differs between these, so compare with care.")
    return Figures(columns, rows, notes)


def cell(measurement: Measurement | None) -> Cell:
    if measurement is None:
        return Cell(reason="the report does not have it")
    if not measurement.samples:
        return Cell(reason=measurement.reason, failed=measurement.failed)
    # A later version's measurement has a unit that this one does not know.
    show = KINDS[measurement.name].show if measurement.name in KINDS else _digits
    ends = sorted((min(measurement.samples), max(measurement.samples)), reverse=show is _rate)
    low, high = map(show, ends)
    ratio = measurement.ratio
    return Cell(
        value=show(measurement.median),
        spread=f"{low.removesuffix(' ' + high.rpartition(' ')[2])} to {high}",
        floor=show(measurement.floor_median),
        ratio_text=f"{ratio:.2f}x" if ratio < 9.995 else f"{_digits(ratio)}x",
        ratio=ratio,
        note=measurement.note,
    )


def setup(bench: Bench) -> str:
    return f"{amount(bench.size)} of state, saved to {bench.filesystem}; {bench.machine}"


def best_interval(save: float, mtbf: float) -> float:
    """The seconds of training between saves that waste least: Daly's higher-order estimate.

    J. T. Daly, "A higher order estimate of the optimum checkpoint interval for restart dumps", 2006.
    """
    if save >= 2 * mtbf:
        return mtbf
    share = save / (2 * mtbf)
    return math.sqrt(2 * save * mtbf) * (1 + math.sqrt(share) / 3 + share / 9) - save


def wasted_share(interval: float, save: float, restart: float, mtbf: float) -> float:
    """The share of the wall time that goes to saves, restarts and lost work, in Daly's model."""
    cycle = (interval + save) / mtbf
    return 1 - interval / mtbf * math.exp(-restart / mtbf - cycle) / -math.expm1(-cycle)


def _intervals(bench: Bench) -> list[str]:
    def median(name: str) -> float:
        found = bench.find(name)
        return found.median if found and found.samples else 0.0

    lines = []
    for way, verb in (("save", "save"), ("background", "save in the background")):
        if not (blocked := median(f"{way}.blocked")):
            continue
        durable = max(blocked, median(f"{way}.durable"))
        # A save cannot begin before the last is written, and until then a failure goes back one further.
        interval = max(best_interval(blocked, bench.mtbf), durable - blocked)
        wasted = wasted_share(interval, blocked, median("restart") + durable - blocked, bench.mtbf)
        lines.append(
            f"With a failure every {duration(bench.mtbf)}, {verb} every {duration(interval)}. "
            f"Saves, restarts and lost work then take {wasted:.2%} of the time."
        )
    return lines
