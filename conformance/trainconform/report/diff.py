"""What changed between two reports."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import StrEnum

from trainconform.errors import UsageError
from trainconform.report import detail
from trainconform.report.figures_diff import show_moves
from trainconform.report.masking import masked_finding, masked_scenario
from trainconform.report.text import new_console, printable, show_fields
from trainconform.result import Outcome, Report, Result

_BROKEN = (Outcome.CRASH, Outcome.TIMEOUT, Outcome.ERROR)
_FINDINGS_SHOWN = 5

_Findings = dict[tuple[str, str], str]
"""By scenario and message, less what differs from run to run, the words to show."""


class ChangeKind(StrEnum):
    REGRESSION = "regression"
    FIXED = "fixed"
    CHANGED = "changed"


@dataclass(frozen=True)
class Change:
    old: Result
    new: Result

    @property
    def kind(self) -> ChangeKind | None:
        """A pass that is not shown again is lost, whatever the reason, and though the failure be known."""
        old, new = self.old, self.new
        before, after = old.outcome, new.outcome
        if before == Outcome.PASS and (after != Outcome.PASS or len(new.incomplete) > len(old.incomplete)):
            return ChangeKind.REGRESSION
        if (before.is_failure and after in _BROKEN) or self._has_new_violation():
            return ChangeKind.REGRESSION
        if after == Outcome.PASS and (before.is_failure or before in _BROKEN) and not new.incomplete:
            return ChangeKind.FIXED
        return None if _gist(old) == _gist(new) else ChangeKind.CHANGED

    def _has_new_violation(self) -> bool:
        """Not one that only lost its excuse, as when an upgrade leaves the entry's range of versions."""
        if (self.old.outcome, self.new.outcome) != (Outcome.KNOWN, Outcome.VIOLATION):
            return False
        scenario = masked_scenario(self.new.scenario)
        seen = [finding for name, finding in _findings(self.old) if name == scenario]
        return not seen or (self.new.known is not None and masked_finding(self.new.message) not in seen)

    @property
    def heading(self) -> str:
        before, after = ("; ".join([each.outcome, *detail.qualifiers(each)]) for each in (self.old, self.new))
        change = f"{after}, with other findings" if before == after else f"{before} -> {after}"
        return f"{self.kind}: {self.new.clause} ({self.new.level}): {change}"

    @property
    def rows(self) -> list[tuple[str, str]]:
        old, new = self.old, self.new
        before, after = _findings(old), _findings(new)
        rows = _only_in(before, after, "was") + _only_in(after, before, "now")
        if not new.outcome.is_failure or after.keys() <= before.keys():
            # A run that ends at a violation has not shown that the later ones are gone.
            rows = [] if new.outcome == Outcome.VIOLATION else rows
            rows += [("scenario", new.scenario), ("now", new.message)]
        rows += [("missing", reason) for reason in new.incomplete if reason != new.message]
        rows += [("known", new.reason)] if new.outcome == Outcome.KNOWN else []
        rows += [("rerun", new.rerun)] if self.kind == ChangeKind.REGRESSION else []
        return [row for row in rows if row[1]]


def _findings(result: Result) -> _Findings:
    found = [(result.scenario, result.message)] if result.outcome.is_failure else []
    found += [(each["scenario"], each["finding"]) for each in result.excused]
    return {
        (masked_scenario(scenario), masked_finding(finding)): f"{scenario}\n{finding}".strip()
        for scenario, finding in found
    }


def _gist(result: Result) -> object:
    measured = (bool(result.incomplete), bool(result.partial))
    return result.outcome, measured, set(result.passes_with), set(_findings(result))


def _only_in(findings: _Findings, others: _Findings, name: str) -> list[tuple[str, str]]:
    own = [words for key, words in findings.items() if key not in others]
    more = [f"{len(own) - _FINDINGS_SHOWN} more"] if len(own) > _FINDINGS_SHOWN else []
    return [(name, words) for words in own[:_FINDINGS_SHOWN] + more]


def show_diff(old: Report, new: Report, only: Collection[str] | None = None) -> int:
    """Print the changes, in all clauses or in `only` these, and return the exit status."""
    if old.bench or new.bench:
        if only is not None:
            raise UsageError("--select and --level choose clauses, which a benchmark does not have")
        return show_moves(old, new)
    if bool(old.backend.store) != bool(new.backend.store):
        store = old.backend.store or new.backend.store
        raise UsageError(
            f"one report is of a run on a disk, and the other of a run with --store {store}. To see them "
            "side by side, use `trainconform report OLD.json NEW.json --html FILE`"
        )
    olds, news = (
        {result.clause: result for result in report.results if only is None or result.clause in only}
        for report in (old, new)
    )
    shared = [clause for clause in news if clause in olds]
    if all(olds[clause].outcome.is_skip for clause in shared):
        raise UsageError(
            "there is nothing to compare: the second report has no clause that the first measured"
        )
    changes = [Change(olds[clause], news[clause]) for clause in shared]
    lost = [clause for clause in olds if clause not in news and olds[clause].outcome == Outcome.PASS]
    console = new_console()
    show_fields(
        console, [("old", old.backend.title), ("new", new.backend.title), *_changes_of_set_up(old, new)]
    )
    if lost:
        console.print(
            f"\n{ChangeKind.REGRESSION}: passes that the new report does not have", style="bold red"
        )
        hint = "if they were left out on purpose, give `diff` the same --select and --level as `run`"
        show_fields(console, [("clauses", ", ".join(lost)), ("note", hint)])
    for kind, style in zip(ChangeKind, ("bold red", "green", None), strict=True):
        for change in (each for each in changes if each.kind == kind):
            console.print(printable(f"\n{change.heading}"), style=style)
            show_fields(console, change.rows, verbatim=["rerun"])
    for name, own in (("old", olds), ("new", news)):
        if alone := [clause for clause in own if clause not in shared + lost]:
            console.print(f"\nnot compared, as only the {name} report has them")
            show_fields(console, [("clauses", ", ".join(alone))])
    kinds = [change.kind for change in changes] + [ChangeKind.REGRESSION] * len(lost)
    counts = ", ".join(f"{kind}: {kinds.count(kind)}" for kind in ChangeKind)
    console.print(f"\nClauses compared: {len(shared) + len(lost)}; {counts}.", style="bold")
    return int(ChangeKind.REGRESSION in kinds)


def _changes_of_set_up(old: Report, new: Report) -> list[tuple[str, str]]:
    before, after = ([*report.backend.options, *report.backend.glue] for report in (old, new))
    dropped = [("old only", each) for each in before if each not in after]
    return dropped + [("new only", each) for each in after if each not in before]
