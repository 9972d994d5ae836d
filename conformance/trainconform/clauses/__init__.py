"""Every clause, one module for each area: scenario in, verdict out. No clause imports a framework."""

import importlib
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from trainconform.clauses.definition import REGISTERED, Clause, Level
from trainconform.errors import UsageError, did_you_mean

# In the order of the spec and the report.
for _module in (
    *("snapshot", "snapshot_restart", "trainer"),
    *("state", "state_wrappers", "state_lists", "state_mismatch", "state_optimizer"),
    *("loader", "loader_faults", "autotune", "autotune_config", "monitor", "monitor_stopping"),
    *("resume", "resume_loader", "crash_kills", "crash_write_errors", "crash_damage"),
    *("parallel", "parallel_jobs", "modes", "modes_operators", "modes_state", "graph", "tensor", "text"),
    *("audit", "audit_kills", "audit_disk"),
):
    importlib.import_module(f"{__name__}.{_module}")

_AREAS = list(dict.fromkeys(clause.area for clause in REGISTERED.values()))
ALL_CLAUSES = {
    clause.id: clause
    for clause in sorted(
        REGISTERED.values(), key=lambda clause: (_AREAS.index(clause.area), list(Level).index(clause.level))
    )
}
CLAUSES = {name: clause for name, clause in ALL_CLAUSES.items() if clause.area != "audit"}
"""Those that grade a backend."""
AUDIT_CLAUSES = {name: clause for name, clause in ALL_CLAUSES.items() if clause.area == "audit"}
"""Those that grade a user's command."""


def find_clause(clause_id: str, among: Mapping[str, Clause] = CLAUSES) -> Clause:
    try:
        return among[clause_id.strip().lower()]
    except KeyError:
        raise UsageError(f"unknown clause {clause_id!r}.{did_you_mean(clause_id, among)}") from None


def select_clauses(
    globs: Sequence[str] = (), levels: Sequence[str] = (), among: Mapping[str, Clause] = CLAUSES
) -> list[Clause]:
    """The clauses that match any glob and any level. An area's name stands for all its clauses."""
    for level in levels:
        if level.lower() not in list(Level):
            raise UsageError(f"unknown level {level!r}; the levels are {', '.join(Level)}")
    matching = {clause_id for glob in globs or ["*"] for clause_id in _require_matches(glob, among)}
    wanted = [level.lower() for level in levels] or list(Level)
    selected = [clause for clause in among.values() if clause.id in matching and clause.level in wanted]
    if not selected:
        chosen = f"that matches {', '.join(globs)}" if globs else "of this command"
        raise UsageError(f"no clause {chosen} has the level {' or '.join(levels)}")
    return selected


def _require_matches(glob: str, among: Mapping[str, Clause]) -> list[str]:
    if found := _matches(glob, among):
        return found
    if _matches(glob, ALL_CLAUSES):
        command = "run" if among is AUDIT_CLAUSES else "audit"
        raise UsageError(f"the clauses that match {glob!r} belong to `trainconform {command}`")
    hint = did_you_mean(glob, [*among, *(f"{clause.area}.*" for clause in among.values())])
    listing = "list --select audit" if among is AUDIT_CLAUSES else "list"
    raise UsageError(f"no clause matches {glob!r}.{hint} `trainconform {listing}` shows them all.")


def _matches(glob: str, among: Mapping[str, Clause]) -> list[str]:
    pattern = glob.strip().lower()
    return [each.id for each in among.values() if fnmatchcase(each.id, pattern) or each.area == pattern]
