"""The words and signs for outcomes, in the reports that go to people who have not read the manual."""

from collections import Counter
from dataclasses import dataclass

from trainconform.result import Outcome, Report, Result


@dataclass(frozen=True)
class Wording:
    sign: str
    """With the name, it makes colour needless."""
    name: str
    meaning: str


WORDING = {
    Outcome.PASS: Wording("✓", "pass", "measured, and the clause holds"),
    Outcome.VIOLATION: Wording("✗", "violation", "a failure: the clause is broken"),
    Outcome.KNOWN: Wording(
        "✗", "known failure", "a failure too, but listed as a known deviation, so the run does not fail on it"
    ),
    Outcome.UNSUPPORTED: Wording(
        "·", "unsupported", "not tested: the framework or its adapter lacks the feature, or it does not apply"
    ),
    Outcome.NOT_RUN: Wording(
        "?", "not-run", "not measured: the machine lacked something, or a control failed"
    ),
    Outcome.CRASH: Wording("!", "crash", "a process died outside the operation under test"),
    Outcome.TIMEOUT: Wording("!", "timeout", "a process hung outside the operation under test"),
    Outcome.ERROR: Wording("!", "error", "a bug in the adapter or the suite"),
}
_LACKING = {"framework": "not in the framework", "adapter": "not in the adapter", "neither": "does not apply"}


def label(result: Result) -> str:
    wording = WORDING[result.outcome]
    return f"{wording.sign} {wording.name}{', stale entry' if result.stale else ''}"


def lacking(result: Result) -> list[str]:
    return [_LACKING[result.lacking_in]] if result.lacking_in in _LACKING else []


def tally(report: Report) -> str:
    """One line, failures first."""
    counts: Counter[Outcome] = report.counts
    failed, known = sum(counts[each] for each in Outcome if each.is_failure), counts[Outcome.KNOWN]
    parts = [f"{failed} failed ({known} known)" if known else f"{failed} failed"]
    parts.append(f"{counts[Outcome.PASS]} passed")
    others = [each for each in Outcome if not each.is_failure and each != Outcome.PASS]
    parts += [f"{counts[each]} {each}" for each in others if counts[each]]
    if stale := sum(result.stale for result in report.results):
        parts.append(f"{stale} with a stale known deviation")
    return ", ".join(parts)


def finding(result: Result) -> str:
    """The gist, for a table."""
    return result.reason if result.outcome == Outcome.KNOWN and result.reason else result.message
