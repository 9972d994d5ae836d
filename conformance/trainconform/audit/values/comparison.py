"""The input and the output of a comparison."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from trainconform.faults.content import Content


@dataclass
class RunFiles:
    """One run's files, with the facts that identify its timestamps, pids and paths."""

    files: Mapping[str, Content]
    began: float
    """`began` and `ended` are `time.time()` values."""
    ended: float
    pids: Collection[int]
    folder: str
    """The run's scratch folder, whose path a file may contain. The path has the same length in every run."""


@dataclass(frozen=True)
class ValueDifference:
    file: str
    name: str
    how: str
    relative: float = math.inf
    """The smallest `rtol` that would accept it."""
    is_scalar: bool = False
    may_be_a_clock: bool = False
    """It may be a coarse timestamp that the uninterrupted runs shared. Another such run would show that."""

    def __str__(self) -> str:
        return f"{self.file}{', ' if self.name else ''}{self.name}: {self.how}"


@dataclass
class Comparison:
    differences: list[ValueDifference] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    """The values that differed but were ignored, each with the reason."""
    as_bytes: list[str] = field(default_factory=list)
    """The files that are at least partly in an unknown format."""
    compared: int = 0
    """How many values were compared. It is 0 if only a few words were left, which prove nothing."""
    unused_ignores: list[str] = field(default_factory=list)
    advice: str = ""

    def __str__(self) -> str:
        if not self.differences:
            return "no difference"
        # A tensor says more than the counters beside it.
        first = min(self.differences, key=lambda each: (each.is_scalar, each.relative == math.inf))
        more = len(self.differences) - 1
        others = f"{more} more differ" if more > 1 else "1 more differs" if more else ""
        return "; ".join(filter(None, [str(first), others, self.advice]))
