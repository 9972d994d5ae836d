"""One result, spelled out as a good compiler spells out an error."""

from trainconform.clauses import CLAUSES
from trainconform.report.result import Outcome, Result

_OUTPUT_LINES = 15


def label(result: Result) -> str:
    return "stale" if result.stale else result.outcome


def heading(result: Result) -> str:
    return f"{label(result)}: {result.clause} ({result.level})"


def fields(result: Result) -> list[tuple[str, str]]:
    clause = CLAUSES[result.clause]
    rows = [("clause", clause.sentence)]
    if result.outcome in (Outcome.VIOLATION, Outcome.KNOWN):
        rows += [("scenario", result.scenario), ("checked", result.subject)]
        rows += [("expected", result.expected), ("actual", result.actual)]
        rows += [("cost", clause.cost), ("cure", clause.cure)]
    else:
        rows.append(("problem", result.message))
    rows += [("known", result.reason), *(("note", note) for note in result.notes)]
    rows += [("output", "\n".join(result.output.splitlines()[-_OUTPUT_LINES:])), ("rerun", result.rerun)]
    return [(name, text) for name, text in rows if text]


def as_text(result: Result) -> str:
    rows = [f"  {name:<9} {text}".replace("\n", "\n" + " " * 12) for name, text in fields(result)]
    return "\n".join([heading(result), *rows])
