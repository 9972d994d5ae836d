"""The Markdown report, for a pull request's comment or a CI job's summary.

Text from a report goes only into code spans and fenced blocks. Escaped prose would not do: GitHub still
turns `@name`, `#7` and addresses into mentions and links.
"""

import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from trainconform.audit.conclusion import verdict_of
from trainconform.report import detail, outcomes, selection
from trainconform.report.figures import Cell, figures
from trainconform.report.matrix import Column, Matrix, Row, column_names, matrix_of
from trainconform.report.problems import Problem, problems_of
from trainconform.report.text import printable
from trainconform.result import Outcome, Report, Result

SIZE_LIMIT = 60_000
"""In bytes. GitHub refuses a comment of over 65,536 characters."""
_LONGEST_SPAN, _LONGEST_BLOCK, _WIDTH = 300, 6_000, 100
_CUT = "The rest does not fit in a comment. The HTML and JSON reports have all of it."


def render(reports: Sequence[Report]) -> str:
    """The summary comes before the evidence, so that a cut at the size limit loses the least."""
    matrix = matrix_of(reports)
    if len(reports) == 1 and reports[0].is_audit:
        blocks = [*_audit(reports[0])]
    else:
        blocks = ["## trainconform\n\n", *_overview(matrix), *_figures(reports), *_evidence(matrix)]
    kept, room = list[str](), SIZE_LIMIT - len(_CUT) - 2
    for block in blocks:
        if (room := room - len(block.encode())) < 0:
            return "".join([*kept, f"\n{_CUT}\n"])
        kept.append(block)
    return "".join(kept).rstrip() + "\n"


def _fence_for(text: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])


def _cut(text: str, longest: int) -> str:
    return text if len(text) <= longest else f"{text[:longest]}..."


def _code(text: str) -> str:
    line = _cut(" ".join(printable(text).split()), _LONGEST_SPAN)
    fence, space = _fence_for(line, 1), " " if "`" in line else ""
    return f"{fence}{space}{line}{space}{fence}" if line else ""


def _fenced(text: str, language: str = "text") -> str:
    body = printable(text)
    # A command that is cut would do something else.
    if len(body) > _LONGEST_BLOCK:
        body, language = f"{body[:_LONGEST_BLOCK]}\n... cut here; the JSON report has the rest", "text"
    fence = _fence_for(body, 3)
    return f"{fence}{language}\n{body}\n{fence}\n\n"


def _prose(text: str) -> str:
    """For the suite's own sentences, whose backticks mark code."""
    parts = text.split("`")
    parts[::2] = [re.sub(r"[\\*_<\[$~]", r"\\\g<0>", part) for part in parts[::2]]
    return "`".join(parts)


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |\n"

    if lines := list(map(line, rows)):
        yield line(head) + "|---" * len(head) + "|\n"
        yield from lines
        yield "\n"


def _folded(summary: str, body: str) -> str:
    return f"<details><summary>{summary}</summary>\n\n{body}</details>\n\n"


def _fields(result: Result, rows: Iterable[tuple[str, str]]) -> str:
    """As in the terminal. A fenced block does not wrap its lines."""
    lines = []
    for name, text in rows:
        body = text if name in detail.verbatim(result) else _wrapped(text)
        lines.append(f"{name:<10}" + body.replace("\n", "\n" + " " * 10))
    return _fenced("\n".join(lines))


def _wrapped(text: str) -> str:
    wrapper = textwrap.TextWrapper(_WIDTH - 10, break_long_words=False, break_on_hyphens=False)
    return "\n".join(map(wrapper.fill, text[: 2 * _LONGEST_BLOCK].split("\n")))


def _caveats(report: Report) -> list[str]:
    lines = []
    if share := selection.share(report):
        flags = selection.flags(report)
        which = f"selected with {_code(flags)}" if flags else f"namely {_code(selection.clauses_run(report))}"
        lines.append(f"Only {share}, {which}.")
    if report.nothing_ran:
        lines.append("No clause could run.")
    lines += [f"The run is incomplete: {_code(reason)}" for reason in report.lacking]
    return lines + [f"Note: {_code(note)}" for note in report.backend.notes]


def _summary(column: Column) -> str:
    report, name = column.report, _code(f"{column.name} {column.version}")
    verdict = f" {verdict_of(report).title}." if report.is_audit else ""
    line = f"- {name}: {outcomes.tally(report)}.{verdict}"
    return "\n  - ".join([line, *_caveats(report)]) + "\n"


def _needs_reading(result: Result | None) -> bool:
    if result is None:
        return False
    is_fine = result.outcome in (Outcome.PASS, Outcome.UNSUPPORTED)
    return not is_fine or result.stale or bool(detail.qualifiers(result))


def _outcome(result: Result) -> str:
    words = [*outcomes.lacking(result), *map(_code, detail.qualifiers(result))]
    label = outcomes.label(result)
    return "; ".join([f"**{label}**" if result.is_unexpected else label, *words])


def _finding(result: Result) -> str:
    return _code(outcomes.finding(result))


def _overview(matrix: Matrix) -> Iterator[str]:
    def cells(row: Row) -> list[str]:
        if len(row.cells) == 1 and row.cells[0]:
            return [_outcome(row.cells[0]), _finding(row.cells[0])]
        return [
            _outcome(result) if result else selection.why_absent(column.report, row.clause, row.level)[0]
            for column, result in zip(matrix.columns, row.cells, strict=True)
        ]

    yield from map(_summary, matrix.columns)
    yield "\n"
    rows = [row for row in matrix.rows if any(map(_needs_reading, row.cells))]
    rows.sort(key=lambda row: not any(result and result.is_unexpected for result in row.cells))
    names = [_code(column.name) for column in matrix.columns]
    head = ["Clause", "Level", *(names if len(names) > 1 else ["Outcome", "Finding"])]
    yield from _table(head, ([_code(row.clause), _code(row.level), *cells(row)] for row in rows))
    if rows and len(rows) < len(matrix.rows):
        yield "The other clauses pass in full, are unsupported or were left out.\n\n"
    if Outcome.KNOWN in matrix.outcomes:
        yield f"A known failure is {outcomes.WORDING[Outcome.KNOWN].meaning}.\n\n"


def _evidence(matrix: Matrix) -> Iterator[str]:
    found = [(column, result) for column in matrix.columns for result in column.report.results]
    found = [
        (column, result) for column, result in found if result.is_unexpected or result.outcome.is_failure
    ]
    for column, result in sorted(found, key=lambda pair: not pair[1].is_unexpected):
        heading = f"#### {outcomes.label(result)}: {_code(result.clause)} on {_code(column.name)}\n\n"
        body = _fields(result, [row for row in detail.fields(result) if row[0] != "rerun"]) + _rerun(result)
        yield heading + (body if result.is_unexpected else _folded("Evidence", body))


def _rerun(result: Result) -> str:
    return _fenced(result.rerun, "sh") if result.rerun else ""


def _figure(cell: Cell) -> str:
    if cell.ratio is None:
        return f"{'failed' if cell.failed else 'not measured'}: {_code(cell.reason)}"
    note = f"; {_code(cell.note)}" if cell.note else ""
    return f"**{cell.ratio_text}**: {cell.value} ({cell.spread}); floor {cell.floor}{note}"


def _figures(reports: Sequence[Report]) -> Iterator[str]:
    found = figures(reports)
    if not found.columns:
        return
    names = list(map(_code, column_names([column.report for column in found.columns])))
    yield "### Benchmarks\n\n"
    # A later version's measurement is titled by its name in the report.
    rows = (
        [row.title if row.meaning else _code(row.title), row.floor, *map(_figure, row.cells)]
        for row in found.rows
    )
    yield from _table(["Measurement", "Floor", *names], rows)
    for name, column in zip(names, found.columns, strict=True):
        lines = [*column.intervals, *(f"Warning: {_code(each)}" for each in column.warnings)]
        yield "\n  - ".join([f"- {name}: {_code(column.setup)}", *lines]) + "\n"
    yield f"\n{' '.join(found.notes)}\n\n"


def _audit(report: Report) -> Iterator[str]:
    verdict, problems = verdict_of(report), problems_of(report)
    yield f"## trainconform audit: {verdict.title}\n\n{_fenced(report.backend.name, 'sh')}"
    yield f"{_prose(verdict.sentence)}\n\n"
    yield "".join(f"- {line}\n" for line in [f"{outcomes.tally(report)}.", *_caveats(report)]) + "\n"
    rest = [result for result in report.results if result.outcome != Outcome.VIOLATION]
    yield from (_problem(number, problem) for number, problem in enumerate(problems, 1))
    yield "### The other clauses\n\n" if problems and rest else ""
    rows = ([_code(each.clause), _code(each.level), _outcome(each), _finding(each)] for each in rest)
    yield from _table(["Clause", "Level", "Outcome", "Why"], rows)
    if set_up := report.backend.options:
        yield _folded("How it was measured", _fenced("\n".join(map(_wrapped, set_up))))


def _problem(number: int, problem: Problem) -> str:
    result = problem.result
    text = f"### {number}. {_code(result.clause)} ({_code(result.level)})\n\n"
    text += f"**Cost.** {_prose(problem.cost)}\n\n" if problem.cost else ""
    text += f"**Cause.**\n\n{_fenced(_wrapped(result.cause))}" if result.cause else ""
    if problem.same_fix_as:
        text += f"**Fix.** The same as for {_code(problem.same_fix_as)}.\n\n"
    elif result.fix:
        text += f"**Fix.**\n\n{_fenced(result.fix)}"
    elif problem.usual_fix:
        text += f"**Fix.** {_prose(problem.usual_fix)}\n\n"
    timeline = [("timeline", result.timeline)] if result.timeline else []
    return text + _folded("Evidence", _fields(result, problem.evidence + timeline) + _rerun(result))
