"""Every clause, one module for each area: scenario in, verdict out. No clause imports a framework."""

import importlib
from collections.abc import Sequence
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
):
    importlib.import_module(f"{__name__}.{_module}")

_AREAS = list(dict.fromkeys(clause.area for clause in REGISTERED.values()))
CLAUSES = {
    clause.id: clause
    for clause in sorted(
        REGISTERED.values(), key=lambda clause: (_AREAS.index(clause.area), list(Level).index(clause.level))
    )
}


def find_clause(clause_id: str) -> Clause:
    try:
        return CLAUSES[clause_id.strip().lower()]
    except KeyError:
        raise UsageError(f"unknown clause {clause_id!r}.{did_you_mean(clause_id, CLAUSES)}") from None


def select_clauses(globs: Sequence[str] = (), levels: Sequence[str] = ()) -> list[Clause]:
    """The clauses that match any glob and any level. An area's name stands for all its clauses."""
    for level in levels:
        if level.lower() not in list(Level):
            raise UsageError(f"unknown level {level!r}; the levels are {', '.join(Level)}")
    matching = {clause_id for glob in globs or ["*"] for clause_id in _matches(glob)}
    wanted = [level.lower() for level in levels] or list(Level)
    selected = [clause for clause in CLAUSES.values() if clause.id in matching and clause.level in wanted]
    if not selected:
        raise UsageError(f"no clause that matches {', '.join(globs)} has the level {' or '.join(levels)}")
    return selected


def _matches(glob: str) -> list[str]:
    pattern = glob.strip().lower()
    found = [each.id for each in CLAUSES.values() if fnmatchcase(each.id, pattern) or each.area == pattern]
    if not found:
        hint = did_you_mean(glob, [*CLAUSES, *(f"{area}.*" for area in _AREAS)])
        raise UsageError(f"no clause matches {glob!r}.{hint} `trainconform list` shows them all.")
    return found
