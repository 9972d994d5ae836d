"""Reports side by side: a row for each clause, and a column for each report."""

from collections.abc import Sequence
from dataclasses import dataclass

from trainconform.clause import Level
from trainconform.harness.loading import Graded
from trainconform.report import selection
from trainconform.report.text import printable
from trainconform.result import Outcome, Report, Result
from trainconform.spec import ALL_CLAUSES


@dataclass(frozen=True)
class Column:
    report: Report
    name: str
    """No other column has it, so it can stand in an address."""

    @property
    def version(self) -> str:
        """Empty if the name has it."""
        version = self.report.backend.version
        return "" if version in self.name.split() else version


@dataclass(frozen=True)
class Row:
    clause: str
    level: str
    sentence: str
    cells: list[Result | None]


@dataclass(frozen=True)
class Matrix:
    columns: list[Column]
    areas: dict[str, list[Row]]

    @property
    def rows(self) -> list[Row]:
        return [row for rows in self.areas.values() for row in rows]

    @property
    def alike(self) -> list[list[Column]]:
        """Runs with the same clauses and the same gaps, which one notice can describe."""
        groups: dict[object, list[Column]] = {}
        for column in self.columns:
            report = column.report
            key = (
                selection.share(report),
                selection.flags(report),
                selection.clauses_run(report),
                *report.lacking,
            )
            groups.setdefault(key, []).append(column)
        return list(groups.values())

    @property
    def levels(self) -> list[str]:
        found = {row.level for row in self.rows}
        return [*(each for each in Level if each in found), *sorted(found.difference(Level))]

    @property
    def outcomes(self) -> list[Outcome]:
        return [each for each in Outcome if any(column.report.counts[each] for column in self.columns)]


def matrix_of(reports: Sequence[Report]) -> Matrix:
    """In the spec's order. A clause of a later version comes last in its area."""
    graded = [report for report in reports if report.results or not report.bench]
    found = [{result.clause: result for result in report.results} for report in graded]
    any_result = {clause: result for column in found for clause, result in column.items()}
    areas: dict[str, list[Row]] = {}
    for clause in dict.fromkeys([*(each for each in ALL_CLAUSES if each in any_result), *any_result]):
        result, sentence = any_result[clause], ALL_CLAUSES[clause].sentence if clause in ALL_CLAUSES else ""
        row = Row(clause, result.level, sentence, [column.get(clause) for column in found])
        areas.setdefault(result.area, []).append(row)
    return Matrix(list(map(Column, graded, column_names(graded))), areas)


def column_names(reports: Sequence[Report]) -> list[str]:
    """Reports of one backend are told apart by their versions, or else by their order."""
    plain = [_name_of(report.backend) for report in reports]
    names: list[str] = []
    for report, name in zip(reports, plain, strict=True):
        stem = f"{name} {report.backend.version}" if plain.count(name) > 1 else name
        stem = " ".join(printable(stem).split()) or "unnamed"
        numbered = (f"{stem} ({number})" for number in range(2, len(reports) + 2))
        names.append(next(each for each in (stem, *numbered) if each not in names))
    return names


def _name_of(backend: Graded) -> str:
    device = "" if backend.device in ("cpu", "") else f" on {backend.device}"
    return backend.name + device + (f", saving to {backend.store}" if backend.store else "")
