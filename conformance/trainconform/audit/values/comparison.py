"""What goes into a comparison, and what comes out."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Protocol


class File(Protocol):
    @property
    def digest(self) -> str:
        """Equal for equal contents."""

    def read(self) -> bytes: ...


@dataclass
class Produced:
    """One run's files, and what is known of the run."""

    files: Mapping[str, File]
    began: float
    """By `time.time()`, as is `ended`."""
    ended: float
    pids: Collection[int]
    folder: str
    """The run's scratch folder, which a file may name. It has the same length in every run."""


@dataclass(frozen=True)
class Difference:
    file: str
    name: str
    how: str
    relative: float = math.inf
    """The least `rtol` that would pass it."""
    is_scalar: bool = False
    may_be_a_clock: bool = False
    """The uninterrupted runs may have shared a coarse clock's reading. One more of them would tell."""

    def __str__(self) -> str:
        return f"{self.file}{', ' if self.name else ''}{self.name}: {self.how}"


@dataclass
class Comparison:
    differences: list[Difference] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    """The values that differed and were passed over, each with the reason."""
    as_bytes: list[str] = field(default_factory=list)
    """The files of which some part is in no known format."""
    compared: int = 0
    """How many values were compared. It is 0 if no more than a few words were left, which is no result."""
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
