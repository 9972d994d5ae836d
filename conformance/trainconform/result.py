"""One clause's result, a whole run's, and the exit status that follows from it."""

from collections import Counter
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, TypedDict

from trainconform.backend import Missing, NotRun
from trainconform.comparison import Comparison, Trajectories
from trainconform.harness.loading import Graded
from trainconform.harness.verdict import Remarks, Violation
from trainconform.measurement import Bench


class Outcome(StrEnum):
    PASS = "pass"
    VIOLATION = "violation"
    KNOWN = "known"
    UNSUPPORTED = "unsupported"
    NOT_RUN = "not-run"
    CRASH = "crash"
    TIMEOUT = "timeout"
    ERROR = "error"

    @property
    def is_skip(self) -> bool:
        return self in (Outcome.UNSUPPORTED, Outcome.NOT_RUN)

    @property
    def is_failure(self) -> bool:
        """The clause is broken, whether or not that was known."""
        return self in (Outcome.VIOLATION, Outcome.KNOWN)


class KnownEntry(TypedDict, total=False):
    """A known deviation, as a report shows it."""

    reason: str
    versions: str
    package: str
    link: str
    cure: str
    disclaimed: bool | None
    scenario: list[str]
    finding: list[str]


class ExcusedViolation(TypedDict):
    scenario: str
    finding: str
    reason: str


@dataclass(frozen=True)
class Result:
    """The fields are those of the JSON report: see docs/reports.md."""

    clause: str
    level: str
    outcome: Outcome
    message: str = ""
    seconds: float = 0.0
    scenario: str = ""
    subject: str = ""
    expected: str = ""
    actual: str = ""
    notes: list[str] = field(default_factory=list)
    known: KnownEntry | None = None
    stale: bool = False
    rerun: str = ""
    output: str = ""
    course: Trajectories | None = None
    """Both runs' trajectories. The report's format fixes this name."""
    comparison: Comparison | None = None
    cause: str = ""
    fix: str = ""
    """What to change, for this cause and this framework."""
    timeline: str = ""
    incomplete: list[str] = field(default_factory=list)
    partial: str = ""
    glue: list[str] = field(default_factory=list)
    passes_with: list[str] = field(default_factory=list)
    excused: list[ExcusedViolation] = field(default_factory=list)
    untried: str = ""
    lacking_in: str = ""
    """For `unsupported`: "framework", "adapter", "neither" if the clause does not apply, or "" if unknown."""

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Result":
        return replace(cls(**fields), outcome=Outcome(fields["outcome"]))

    def violated(self, violation: Violation, output: str) -> "Result":
        return replace(
            self,
            outcome=Outcome.VIOLATION,
            message=violation.finding,
            scenario=violation.scenario,
            subject=violation.subject,
            expected=violation.expected,
            actual=violation.actual,
            output=output,
            course=violation.trajectory,
            comparison=violation.comparison,
        )

    def not_run(self, reason: NotRun) -> "Result":
        lacking = [str(reason)] if isinstance(reason, Missing) else []
        return replace(self, outcome=Outcome.NOT_RUN, message=str(reason), incomplete=lacking)

    def with_remarks(self, remarks: Remarks) -> "Result":
        return replace(
            self,
            notes=list(dict.fromkeys(self.notes + remarks.notes)),
            incomplete=list(dict.fromkeys(self.incomplete + remarks.incomplete)),
            partial="; ".join(filter(None, [self.partial, *remarks.partial])),
        )

    @property
    def area(self) -> str:
        return self.clause.partition(".")[0]

    @property
    def reason(self) -> str:
        """The known deviation's reason."""
        return self.known.get("reason", "") if self.known else ""

    @property
    def is_unexpected(self) -> bool:
        return self.stale or self.outcome in (
            Outcome.VIOLATION,
            Outcome.CRASH,
            Outcome.TIMEOUT,
            Outcome.ERROR,
        )

    def fails(self, require_all: bool) -> bool:
        return self.is_unexpected or (require_all and bool(self.incomplete))


@dataclass(frozen=True)
class Selection:
    """The values of `--select` and `--level`."""

    select: list[str]
    level: list[str]


@dataclass(frozen=True)
class Report:
    backend: Graded
    results: list[Result]
    seconds: float = 0.0
    require_all: bool = False
    """Whether an incomplete run fails."""
    bench: Bench | None = None
    """The figures of `trainconform bench`, whose report has no results."""
    selection: Selection | None = None

    @property
    def is_audit(self) -> bool:
        return not self.backend.device

    @property
    def lacking(self) -> list[str]:
        """Why the run is incomplete, if it is."""
        return list(dict.fromkeys(reason for result in self.results for reason in result.incomplete))

    @property
    def counts(self) -> Counter[Outcome]:
        return Counter(result.outcome for result in self.results)

    @property
    def nothing_ran(self) -> bool:
        return all(result.outcome.is_skip for result in self.results)

    @property
    def exit_status(self) -> int:
        if self.bench:
            return self.bench.exit_status
        if self.counts[Outcome.ERROR] or self.nothing_ran:
            return 2
        return int(any(result.fails(self.require_all) for result in self.results))
