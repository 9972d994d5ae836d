"""Applies known deviations to a result: a violation becomes `known`, and an unused entry is stale."""

from collections.abc import Sequence
from dataclasses import replace

import msgspec

from trainconform.harness.excuses import Excuses, matches
from trainconform.harness.loading import BackendInfo
from trainconform.harness.verdict import Remarks
from trainconform.independence import INDEPENDENT
from trainconform.known import Deviation
from trainconform.result import ExcusedViolation, KnownEntry, Outcome, Result

_STALE = "stale known deviation: the clause passes, so remove the entry or narrow its versions"


class ClauseDeviations:
    """The known deviations of one clause. `listed` has the adapter's entries first, and then the user's."""

    def __init__(self, clause: str, listed: Sequence[Deviation], backend: BackendInfo) -> None:
        self._entries: list[Deviation] = []
        self._notes: list[str] = []
        for entry in (each for each in listed if each.clause == clause and each.is_for_this_python):
            if not entry.is_for_storage_of(backend):
                continue
            if entry.applies_to(backend):
                # An entry for the whole clause stands alone, so the later of the two wins.
                kept = [each for each in self._entries if each.scenario and entry.scenario]
                self._entries = [*kept, entry]
            else:
                package = entry.package or backend.name
                self._notes = [f"its known deviation is for {package} {entry.versions}, not this"]
        # After an entry that excuses anything, to go on could not change the outcome.
        scopes = tuple(entry.scope for entry in self._entries if entry.scenario)
        self.excuses = Excuses(scopes, INDEPENDENT.get(clause, ()))

    def apply(self, ending: Result, remarks: Remarks) -> Result:
        """`ending` is how the clause ended, after it had gone past the violations in `remarks`.

        A deviation excuses a violation and nothing else. One that had nothing to excuse is stale.
        """
        if not self._entries:
            return replace(ending, notes=ending.notes + self._notes)
        found = [ending.violated(each, each.output) for each in remarks.excused]
        untried = list(remarks.untried)
        result = ending
        if ending.outcome == Outcome.VIOLATION and (covering := self._covering(ending)):
            found.append(ending)
            why = "" if covering[0].scenario else ", which names no scenario and so excuses any violation"
            untried.append(f"whatever comes after the known deviation{why}")
            result = replace(found[0], outcome=Outcome.KNOWN)
        elif found and (ending.outcome == Outcome.PASS or ending.outcome.is_skip):
            untried += [f"the rest of the clause: {ending.message}"] if ending.outcome.is_skip else []
            result = replace(found[0], outcome=Outcome.KNOWN)
        shown = self._covering(result)[0] if result.outcome == Outcome.KNOWN else self._entries[0]
        entry = msgspec.convert(vars(shown), KnownEntry)
        excused = [
            ExcusedViolation(
                scenario=each.scenario, finding=each.message, reason=self._covering(each)[0].reason
            )
            for each in found
        ]
        result = replace(result, known=entry, excused=excused, untried="; ".join(untried))
        if result.outcome == Outcome.VIOLATION:
            return replace(result, notes=[self._why_new(result), *result.notes])
        if result.untried or result.incomplete or result.partial:
            # An entry's violation may lie in what was left out.
            return result
        if result.outcome == Outcome.PASS:
            return replace(result, stale=True, message=_STALE)
        return (
            self._with_idle_entries(result, found, remarks.tried)
            if ending.outcome == Outcome.PASS
            else result
        )

    def _covering(self, violation: Result) -> list[Deviation]:
        return [each for each in self._entries if each.scope.covers(violation.scenario, violation.message)]

    def _why_new(self, violation: Result) -> str:
        if same := [each for each in self._entries if matches(violation.scenario, each.scope.scenarios)]:
            findings = [pattern for entry in same for pattern in entry.finding]
            return f"this is new: in this scenario, the known finding is {_quoted(findings)}"
        scenarios = [pattern for entry in self._entries for pattern in entry.scenario]
        return f"this is new: the clause's known deviations are for {_quoted(scenarios)}"

    def _with_idle_entries(self, result: Result, found: list[Result], tried: list[str]) -> Result:
        used = {entry for each in found for entry in self._covering(each)}
        for entry in (each for each in self._entries if each not in used):
            name = f"the known deviation for {_quoted(entry.scenario)}"
            if stale := any(matches(scenario, entry.scenario) for scenario in tried):
                note = f"{name} is stale: it had nothing to excuse, so remove it or narrow its versions"
            else:
                note = f"{name} matches no scenario that was tried"
            result = replace(result, stale=result.stale or stale, notes=[*result.notes, note])
        return result


def _quoted(patterns: Sequence[str]) -> str:
    return " or ".join(f'"{pattern}"' for pattern in dict.fromkeys(patterns))
