"""Maps an adapter's declarations of `Glue` and `Option` to the clauses that they name."""

from collections.abc import Sequence

from trainconform.adapters import find_target
from trainconform.clauses import RUN_CLAUSES
from trainconform.errors import UsageError
from trainconform.harness.loading import BackendInfo
from trainconform.spec import select_clauses


class Declarations:
    """Making one checks the declarations, or raises `UsageError`."""

    def __init__(self, backend: BackendInfo) -> None:
        self.touching: dict[str, list[str]] = {}
        """By clause, the glue that it uses."""
        self.doing: dict[str, list[str]] = {}
        """By clause, the glue that does the graded job itself."""
        self.options: dict[str, dict[str, str]] = {}
        """By clause, each option's name and backend."""
        for glue in backend.clause_glue:
            for globs, table in ((glue.touches, self.touching), (glue.does, self.doing)):
                for clause in _clauses(globs, f"the glue {glue.text!r} of {backend.name}"):
                    table.setdefault(clause, []).append(glue.text)
        for option in backend.documented_options:
            owner = f"the option {option.name!r} of {backend.name}"
            try:
                find_target(option.backend)
            except UsageError as error:
                raise UsageError(f"{owner}: {error}") from None
            if not option.clauses:
                raise UsageError(f"{owner} names no clause")
            for clause in _clauses(option.clauses, owner):
                self.options.setdefault(clause, {})[option.name] = option.backend


def _clauses(globs: Sequence[str], owner: str) -> list[str]:
    try:
        return [clause.id for clause in select_clauses(globs, among=RUN_CLAUSES)] if globs else []
    except UsageError as error:
        raise UsageError(f"{owner}: {error}") from None
