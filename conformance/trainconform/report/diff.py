"""What changed between two reports."""

from dataclasses import dataclass
from enum import StrEnum

from trainconform.errors import UsageError
from trainconform.report.result import Outcome, Report, Result
from trainconform.report.text import new_console, printable, show_fields

_FAILED = (Outcome.VIOLATION, Outcome.KNOWN)
_BROKEN = (Outcome.CRASH, Outcome.TIMEOUT)


class Kind(StrEnum):
    REGRESSION = "regression"
    FIXED = "fixed"
    CHANGED = "changed"


@dataclass(frozen=True)
class Change:
    old: Result
    new: Result

    @property
    def kind(self) -> Kind:
        """A pass that is not shown again is lost, whatever the reason, and though the failure be known."""
        before, after = self.old.outcome, self.new.outcome
        if before == Outcome.PASS or (after in _BROKEN and before in _FAILED):
            return Kind.REGRESSION
        return Kind.FIXED if after == Outcome.PASS and before in (*_FAILED, *_BROKEN) else Kind.CHANGED


def show_diff(old: Report, new: Report) -> int:
    """Print the changes, and return the exit status."""
    olds, news = ({result.clause: result for result in report.results} for report in (old, new))
    shared = [clause for clause in news if clause in olds]
    if all(olds[clause].outcome.is_skip for clause in shared):
        raise UsageError(
            "there is nothing to compare: the second report has no clause that the first measured"
        )
    changes = [
        Change(olds[clause], news[clause])
        for clause in shared
        if olds[clause].outcome != news[clause].outcome
    ]
    console = new_console()
    show_fields(
        console, [("old", old.backend.title), ("new", new.backend.title), *_changes_of_set_up(old, new)]
    )
    for change in sorted(changes, key=lambda each: list(Kind).index(each.kind)):
        result = change.new
        heading = (
            f"\n{change.kind}: {result.clause} ({result.level}): {change.old.outcome} -> {result.outcome}"
        )
        console.print(
            printable(heading), style={Kind.REGRESSION: "bold red", Kind.FIXED: "green"}.get(change.kind)
        )
        rows = [("scenario", result.scenario), ("now", result.message), ("known", result.reason)]
        rows += [("rerun", result.rerun)] if change.kind == Kind.REGRESSION else []
        show_fields(console, [row for row in rows if row[1]], verbatim=["rerun"])
    for name, own in (("old", olds), ("new", news)):
        if alone := [clause for clause in own if clause not in shared]:
            console.print(f"\nnot compared, as only the {name} report has them")
            show_fields(console, [("clauses", ", ".join(alone))])
    kinds = [change.kind for change in changes]
    counts = ", ".join(f"{kind}: {kinds.count(kind)}" for kind in Kind)
    console.print(f"\nClauses compared: {len(shared)}; {counts}.", style="bold")
    return int(Kind.REGRESSION in kinds)


def _changes_of_set_up(old: Report, new: Report) -> list[tuple[str, str]]:
    before, after = ([*report.backend.options, *report.backend.glue] for report in (old, new))
    dropped = [("old only", each) for each in before if each not in after]
    return dropped + [("new only", each) for each in after if each not in before]
