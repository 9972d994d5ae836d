"""The HTML page: clauses by backends, in one file that needs no network."""

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from trainconform.clause import Level
from trainconform.report import detail, plot
from trainconform.report.text import printable
from trainconform.result import Outcome, Report, Result
from trainconform.spec import ALL_CLAUSES

_PAGE = Path(__file__).with_name("page")
# Each outcome's sign, which with its name makes colour needless, and its meaning.
_LEGEND = {
    Outcome.PASS: ("✓", "measured, and the clause holds"),
    Outcome.VIOLATION: ("✗", "the framework broke the clause"),
    Outcome.KNOWN: ("✗", "a violation that is on the backend's list of known deviations"),
    Outcome.UNSUPPORTED: (
        "·",
        "the framework or its adapter has no such feature, or leaves it to its user",
    ),
    Outcome.NOT_RUN: ("?", "not measured: the machine lacked something, or a control failed"),
    Outcome.CRASH: ("!", "a process died outside the operation under test"),
    Outcome.TIMEOUT: ("!", "a process hung outside the operation under test"),
    Outcome.ERROR: ("!", "a bug in the adapter or the suite"),
}


@dataclass(frozen=True)
class _Row:
    clause: str
    level: str
    sentence: str
    cells: list[Result | None]


def render(reports: Sequence[Report]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_PAGE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    style, script = ((_PAGE / name).read_text("utf-8") for name in ("matrix.css", "matrix.js"))
    areas = _rows_by_area(reports)
    levels = {row.level for rows in areas.values() for row in rows}
    present = {result.outcome for report in reports for result in report.results}
    return environment.get_template("matrix.html").render(
        reports=reports,
        areas=areas,
        levels=[*(each for each in Level if each in levels), *sorted(levels.difference(Level))],
        legend={outcome: entry for outcome, entry in _LEGEND.items() if outcome in present},
        detail=detail,
        plot=plot,
        style=style,
        script=script,
        # Should text ever get past the escaping, the browser still runs and fetches nothing else.
        policy=f"default-src 'none'; img-src data:; style-src {_hash(style)}; script-src {_hash(script)}",
    )


def _rows_by_area(reports: Sequence[Report]) -> dict[str, list[_Row]]:
    """In the spec's order. A clause of a later version comes last in its area."""
    columns = [{result.clause: result for result in report.results} for report in reports]
    any_result = {clause: result for column in columns for clause, result in column.items()}
    areas: dict[str, list[_Row]] = {}
    for clause in dict.fromkeys([*(each for each in ALL_CLAUSES if each in any_result), *any_result]):
        result, sentence = any_result[clause], ALL_CLAUSES[clause].sentence if clause in ALL_CLAUSES else ""
        row = _Row(clause, result.level, sentence, [column.get(clause) for column in columns])
        areas.setdefault(result.area, []).append(row)
    return areas


def _printable(value: Any) -> Any:
    is_text = isinstance(value, str) and not hasattr(value, "__html__")
    return printable(value) if is_text else value


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
