"""Which violations a running clause may go on after. Plain data, so that it travels to a child."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase


def matches(text: str, patterns: Sequence[str]) -> bool:
    """Whether one of them is the whole text. `*` stands for any text, and all else for itself."""
    words = " ".join(text.split())
    return any(fnmatchcase(words, each.replace("[", "[[]").replace("?", "[?]")) for each in patterns)


@dataclass(frozen=True)
class Scope:
    """The violations that one known deviation was written for."""

    scenarios: tuple[str, ...] = ("*",)
    findings: tuple[str, ...] = ("*",)

    def covers(self, scenario: str, finding: str) -> bool:
        return matches(scenario, self.scenarios) and matches(finding, self.findings)


@dataclass(frozen=True)
class Excuses:
    scopes: tuple[Scope, ...] = ()
    independent: tuple[str, ...] = ()
    """Patterns of the clause's scenarios on which nothing later depends. A sweep's points need none."""
    opening: str = ""
    """What the report puts before each scenario's name, such as its mode."""

    def full_name(self, scenario: str) -> str:
        return "; ".join(filter(None, [self.opening, scenario]))

    def cover(self, scenario: str, finding: str) -> bool:
        return any(scope.covers(self.full_name(scenario), finding) for scope in self.scopes)
