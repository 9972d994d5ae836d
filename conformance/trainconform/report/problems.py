"""An audit's violations as its author wants them: worst first, each with its cost, cause and fix."""

from dataclasses import dataclass

from trainconform.audit.conclusion import worst_first
from trainconform.report import detail
from trainconform.result import Report, Result
from trainconform.spec import ALL_CLAUSES

_MARKS = {"UNSAFE": "unsafe", "safe": "safe", "-": "not tried"}
_SHOWN_APART = ("cost", "cause", "fix", "timeline", "rerun")


@dataclass(frozen=True)
class Problem:
    result: Result
    cost: str
    usual_fix: str
    same_fix_as: str
    """An earlier problem's clause, since one fault can violate several."""
    evidence: list[tuple[str, str]]


def problems_of(report: Report) -> list[Problem]:
    first_with: dict[str, str] = {}
    problems = []
    for result in worst_first(report):
        clause = ALL_CLAUSES.get(result.clause)  # a report may be from a later version
        first = first_with.setdefault(result.fix, result.clause)
        problem = Problem(
            result,
            cost=clause.cost if clause else "",
            usual_fix=clause.cure if clause else "",
            same_fix_as=first if result.fix and first != result.clause else "",
            evidence=[row for row in detail.fields(result) if row[0] not in _SHOWN_APART],
        )
        problems.append(problem)
    return problems


def operations(timeline: str) -> list[tuple[str, str]]:
    """Each line's mark and operation. A line with no mark is the rest of a file name that has a newline."""
    found: list[tuple[str, str]] = []
    for line in timeline.split("\n"):
        mark, _, operation = line.partition(" ")
        if mark in _MARKS:
            found.append((_MARKS[mark], operation.lstrip()))
        else:
            mark, operation = found.pop() if found else (_MARKS["-"], "")
            found.append((mark, f"{operation}\n{line}".lstrip()))
    return found
