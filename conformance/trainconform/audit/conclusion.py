"""The audit's last lines: whether the script is safe to launch, and what to change first."""

from dataclasses import dataclass

from trainconform.audit.judge import AUDIT_CLAUSES
from trainconform.clause import Level
from trainconform.result import Outcome, Report, Result

# By how much a violation costs: all the work, then the last checkpoint, then the result.
_URGENCY = (
    *("audit.resumes", "audit.kill-during-save", "audit.write-error", "audit.repeatable"),
    *("audit.exact-resume", "audit.keeps-checkpoints"),
)


@dataclass(frozen=True)
class Verdict:
    title: str
    reason: str
    """It goes on from the title, or is a sentence."""
    outcome: Outcome

    @property
    def sentence(self) -> str:
        return self.reason[:1].upper() + self.reason[1:]

    def __str__(self) -> str:
        return f"{self.title}{':' if self.reason[:1].islower() else '.'} {self.reason}"


def worst_first(report: Report) -> list[Result]:
    return sorted(
        (each for each in report.results if each.outcome == Outcome.VIOLATION),
        key=lambda each: (each.level != Level.CORE, (*_URGENCY, each.clause).index(each.clause)),
    )


def verdict_of(report: Report) -> Verdict:
    if not (violated := worst_first(report)):
        if doubt := _unproven(report, Level.STRICT):
            reason = f"nothing is violated, but there is no full verdict on {doubt}."
            return Verdict("Not shown to be safe to launch", reason, Outcome.NOT_RUN)
        return Verdict("Safe to launch", "it recovered from every fault that was tried.", Outcome.PASS)
    first = violated[0]
    # A report may be from a later version.
    cost = AUDIT_CLAUSES[first.clause].cost if first.clause in AUDIT_CLAUSES else "A clause is violated."
    if first.level == Level.CORE:
        return Verdict("Not safe to launch", cost, Outcome.VIOLATION)
    kills = "it survives a kill"
    if doubt := _unproven(report):
        kills = f"no core clause is violated, but there is no full verdict on {doubt}"
    return Verdict("Not yet safe to launch", f"{kills}, and a strict clause fails. {cost}", Outcome.VIOLATION)


def conclusion(report: Report) -> list[str]:
    """A headline, and the lines below it."""
    lines = [str(verdict_of(report))]
    if not (violated := worst_first(report)):
        return lines
    first, *others = violated
    fix = first.fix or AUDIT_CLAUSES[first.clause].cure
    lines.append(f"Change first, for {first.clause}:")
    lines += [f"  {line}" for line in [*first.cause.splitlines(), *fix.splitlines()]]
    return lines + ([f"Then: {', '.join(each.clause for each in others)}."] if others else [])


def _unproven(report: Report, *more: Level) -> str:
    """The core clauses, and those of the other levels, that did not pass or were not selected."""
    levels, results = (Level.CORE, *more), {each.clause: each for each in report.results}
    due = [each.id for each in AUDIT_CLAUSES.values() if each.level in levels]
    unproven = [each for each in due if each not in results or not _is_settled(results[each])]
    later = [each for each in report.results if each.clause not in AUDIT_CLAUSES and not _is_settled(each)]
    return ", ".join(unproven + ["a clause that this release does not have"] * bool(later))


def _is_settled(result: Result) -> bool:
    return result.outcome in (Outcome.PASS, Outcome.UNSUPPORTED) and not result.incomplete
