"""The audit's last lines: whether the script is safe to launch, and what to change first."""

from trainconform.audit.judge import AUDIT_CLAUSES
from trainconform.clause import Level
from trainconform.result import Outcome, Report, Result

# By how much a violation costs: all the work, then the last checkpoint, then the result.
_URGENCY = (
    *("audit.resumes", "audit.kill-during-save", "audit.write-error", "audit.repeatable"),
    *("audit.exact-resume", "audit.keeps-checkpoints"),
)


def conclusion(report: Report) -> list[str]:
    """A headline, and the lines below it."""
    violated = sorted(
        (each for each in report.results if each.outcome == Outcome.VIOLATION),
        key=lambda each: (*_URGENCY, each.clause).index(each.clause),
    )
    if not violated:
        return [_without_violations(report)]
    first, *others = violated
    clause = AUDIT_CLAUSES[first.clause]
    headline = f"Not safe to launch. {clause.cost}"
    if first.level != Level.CORE:
        doubt = _unproven(report)
        kills = (
            f"no core clause is violated, but there is no full verdict on {doubt}"
            if doubt
            else "it survives a kill"
        )
        headline = f"Not yet safe to launch: {kills}, and a strict clause fails. {clause.cost}"
    lines = [headline, f"Change first, for {first.clause}:"]
    lines += [f"  {line}" for line in [*first.cause.splitlines(), *(first.fix or clause.cure).splitlines()]]
    return lines + ([f"Then: {', '.join(each.clause for each in others)}."] if others else [])


def _without_violations(report: Report) -> str:
    if doubt := _unproven(report, Level.STRICT):
        return (
            f"Not shown to be safe to launch: nothing is violated, but there is no full verdict on {doubt}."
        )
    return "Safe to launch: it recovered from every fault that was tried."


def _unproven(report: Report, *more: Level) -> str:
    """The core clauses, and those of the other levels, that did not pass or were not selected."""
    proven = {each.clause for each in report.results if _is_settled(each)}
    return ", ".join(
        each.id
        for each in AUDIT_CLAUSES.values()
        if each.level in (Level.CORE, *more) and each.id not in proven
    )


def _is_settled(result: Result) -> bool:
    return result.outcome in (Outcome.PASS, Outcome.UNSUPPORTED) and not result.incomplete
