"""Says which clauses a run left out, and why a report has no result for one."""

import shlex
from collections.abc import Mapping

from trainconform.audit.judge import AUDIT_CLAUSES
from trainconform.clause import Clause
from trainconform.clauses import CLAUSES, RUN_CLAUSES, STORE_CLAUSES
from trainconform.result import Report
from trainconform.spec import matches


def _on_offer(report: Report) -> Mapping[str, Clause]:
    return AUDIT_CLAUSES if report.is_audit else RUN_CLAUSES if report.backend.store else CLAUSES


def flags(report: Report) -> str:
    chosen = report.selection
    pairs = [("--select", chosen.select), ("--level", chosen.level)] if chosen else []
    return shlex.join(word for flag, values in pairs for value in values for word in (flag, value))


def share(report: Report) -> str:
    """Such as "3 of 144 clauses". Empty for a whole run, even one of a release with fewer clauses."""
    found = {result.clause for result in report.results}
    total = len(found.union(_on_offer(report)))
    is_whole = len(found) == total or (report.selection and not flags(report))
    return "" if is_whole or report.bench else f"{len(found)} of {total} clauses"


def clauses_run(report: Report) -> str:
    """For a report that does not record its flags. A whole area is given as a glob."""
    found = dict.fromkeys(result.clause for result in report.results)
    gaps = {clause.area for clause in _on_offer(report).values() if clause.id not in found}
    return ", ".join(
        dict.fromkeys(each.clause if each.area in gaps else f"{each.area}.*" for each in report.results)
    )


def why_absent(report: Report, clause_id: str, level: str) -> tuple[str, str]:
    """A few words for the cell, and a sentence."""
    if (clause_id in AUDIT_CLAUSES) != report.is_audit:
        command = "audit" if report.is_audit else "run"
        return "does not apply", f"This report is from `trainconform {command}`, which has no such clause."
    if clause_id in STORE_CLAUSES and not report.backend.store:
        return "needs --store", "This clause runs only with --store, and this run saved to a disk."
    if not (chosen := report.selection):
        return "not in report", "It was not selected, or is newer than the report, which does not say which."
    is_matched = any(matches(glob, clause_id) for glob in chosen.select or ["*"])
    if is_matched and level in [each.lower() for each in chosen.level or [level]]:
        return "not in report", "The release that wrote this report did not have this clause."
    return "not selected", f"The run was limited with {flags(report)}."
