"""Tells whether a system call in one run is one that was chosen from the history of another."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from trainconform.faults.history import Kind, Operation

Pattern = Callable[[str], str]
"""Maps the names that one file has in different runs to the same string."""

_Like = tuple[int | None, str, str]


def any_name(name: str) -> str:
    """The `Pattern` for runs that may give their files different names."""
    return "*"


@dataclass
class Target:
    """It knows a call by its number among those of that rank, name and pattern, in whichever thread."""

    pattern: Pattern
    _chosen: set[tuple[_Like, int]] = field(default_factory=set)
    _seen: Counter[_Like] = field(default_factory=Counter)

    @classmethod
    def of(cls, chosen: Collection[Operation], traced: Iterable[Operation], pattern: Pattern) -> "Target":
        """Any of `chosen` will do. `traced` has all that the other run's recorder is to see."""
        target, identities = cls(pattern), set(map(id, chosen))
        calls = {each.call.name for each in chosen if each.call}
        for operation in traced:
            if operation.call and operation.call.name in calls:
                like = target._like(operation)
                if id(operation) in identities:
                    target._chosen.add((like, target._seen[like]))
                target._seen[like] += 1
        target._seen.clear()
        return target

    def matches(self, operation: Operation) -> bool:
        """Whether the run's next operation is a chosen one."""
        return (like := self._like(operation), self._seen[like]) in self._chosen

    def see(self, operation: Operation) -> None:
        self._seen[self._like(operation)] += 1

    def _like(self, operation: Operation) -> _Like:
        # Ranks race to make a folder.
        rank = None if operation.kind == Kind.MKDIR else operation.rank
        return rank, operation.call.name if operation.call else "", self.pattern(operation.name)
