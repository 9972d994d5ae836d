"""What a clause is, and the decorator that makes one of a function."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, TypeVar

Check = TypeVar("Check", bound=Callable[[Any], None])


class Level(StrEnum):
    CORE = "core"
    STRICT = "strict"
    PADDLE = "paddle"


@dataclass(frozen=True)
class Clause:
    id: str
    level: Level
    sentence: str
    method: str
    """How it is tried."""
    cost: str
    """What a violation costs the user."""
    cure: str
    """The usual cause, and what to do."""
    source: str
    check: Callable[[Any], None]

    @property
    def area(self) -> str:
        return self.id.partition(".")[0]


_REGISTERED: dict[str, Clause] = {}


def clause(clause_id: str, level: Level, *, source: str, cost: str, cure: str) -> Callable[[Check], Check]:
    """The docstring's first paragraph is the clause, and the rest says how it is tried.

    The function's one parameter says where it runs. Annotated as a part, such as `StatePart`, the whole
    function runs in one child. As a `Remote[...]`, `Training` or `Ranks`, it runs in the suite and starts
    children. As an `Injector`, it audits a user's command.
    """

    def register(check: Check) -> Check:
        assert clause_id not in _REGISTERED
        sentence, _, method = (inspect.getdoc(check) or "").partition("\n\n")
        _REGISTERED[clause_id] = Clause(
            clause_id, level, " ".join(sentence.split()), " ".join(method.split()), cost, cure, source, check
        )
        return check

    return register


def clauses_of(package: str) -> dict[str, Clause]:
    """Those that its modules have defined, by area and then by level."""
    found = [each for each in _REGISTERED.values() if each.check.__module__.startswith(f"{package}.")]
    areas = list(dict.fromkeys(each.area for each in found))
    found.sort(key=lambda each: (areas.index(each.area), list(Level).index(each.level)))
    return {each.id: each for each in found}
