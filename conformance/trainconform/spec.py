"""All clauses, of `run` and of `audit`, and how a user picks some."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from trainconform.audit.judge import AUDIT_CLAUSES
from trainconform.clause import Clause, Level
from trainconform.clauses import CLAUSES, RUN_CLAUSES, STORE_CLAUSES
from trainconform.errors import UsageError, did_you_mean

ALL_CLAUSES = RUN_CLAUSES | AUDIT_CLAUSES


def find_clause(clause_id: str, among: Mapping[str, Clause] = RUN_CLAUSES) -> Clause:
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
    if among is CLAUSES and _matches(glob, STORE_CLAUSES):
        raise UsageError(f"the clauses that match {glob!r} need an object store: add `--store s3`")
    if _matches(glob, ALL_CLAUSES):
        command = "run" if among is AUDIT_CLAUSES else "audit"
        raise UsageError(f"the clauses that match {glob!r} belong to `trainconform {command}`")
    hint = did_you_mean(glob, [*among, *(f"{clause.area}.*" for clause in among.values())])
    listing = "list --select audit" if among is AUDIT_CLAUSES else "list"
    raise UsageError(f"no clause matches {glob!r}.{hint} `trainconform {listing}` shows them all.")


def _matches(glob: str, among: Mapping[str, Clause]) -> list[str]:
    return [clause_id for clause_id in among if matches(glob, clause_id)]


def matches(glob: str, clause_id: str) -> bool:
    pattern = glob.strip().lower()
    return fnmatchcase(clause_id, pattern) or clause_id.partition(".")[0] == pattern
