"""Groups the names that one file has in different saves.

A *pattern* is a name with its numbers and random words masked: ckpt-#/rank#.pt. A *family* also keeps the
numbers that identify a part of a save: ckpt-4/rank0.pt and ckpt-8/rank0.pt are one family, rank1.pt another.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import PurePath

_WORD = re.compile(r"[^/.\-= ]+")
_NUMBER = re.compile(
    r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?<![a-z0-9])(?=[a-f]*\d)[0-9a-f]{6,}(?![a-z])|\d+"
)


@dataclass(frozen=True)
class NamePatterns:
    words: frozenset[str]
    """The words in the file names of both uninterrupted runs. Any other word is random."""
    parts: dict[str, list[int]] = field(default_factory=dict)
    """For each pattern, which of its numbers identify a part of a save (such as a rank), not the save."""
    by_suffix: bool = False
    """Group by suffix alone. This is the last resort, if no two names are alike."""
    _known: dict[str, tuple[str, str]] = field(default_factory=dict, init=False, repr=False, compare=False)
    """Each name's pattern and family. They are asked for at every operation."""

    @classmethod
    def shared_by(cls, first: Iterable[str], second: Iterable[str]) -> "NamePatterns":
        words = [
            {w for name in run for w in _WORD.findall(_NUMBER.sub("#", name))} for run in (first, second)
        ]
        return cls(frozenset(words[0] & words[1]))

    def with_parts(self, written: Sequence[str], read: Collection[str]) -> "NamePatterns":
        """`written` is in time order. A pattern has no parts if a restart read only one file of it."""
        read_counts = Counter(map(self.pattern, read))
        numbers = defaultdict(list)
        for name in written:
            numbers[self.pattern(name)].append(self._numbers(name))
        parts = {}
        for pattern, rows in numbers.items():
            columns = list(zip(*rows, strict=False))
            cycling = [index for index, column in enumerate(columns) if _cycles(column)]
            if cycling and len({tuple(row[at] for at in cycling) for row in rows}) == len(rows):
                # No family would repeat, so one of these is the step: it recurs if ranks drift apart.
                cycling.remove(max(cycling, key=lambda at: len(set(columns[at]))))
            if cycling and read_counts[pattern] != 1:
                parts[pattern] = cycling
        return replace(self, parts=parts)

    def pattern(self, name: str) -> str:
        return (self._known.get(name) or self._learn(name))[0]

    def family(self, name: str) -> str:
        return (self._known.get(name) or self._learn(name))[1]

    def _pattern(self, name: str) -> str:
        if self.by_suffix:
            return f"{'*/' * name.count('/')}*{PurePath(name).suffix}"
        return _WORD.sub(lambda word: word[0] if word[0] in self.words else "#", _NUMBER.sub("#", name))

    def _learn(self, name: str) -> tuple[str, str]:
        pattern, numbers = self._pattern(name), self._numbers(name)
        part = [numbers[at] for at in self.parts.get(pattern, []) if at < len(numbers)]
        return self._known.setdefault(name, (pattern, " ".join([pattern, *part])))

    def _numbers(self, name: str) -> list[str]:
        """The numbers in the name, except those inside random words."""
        numbers = iter(_NUMBER.findall(name.replace("#", "")))
        words = _WORD.findall(_NUMBER.sub("\0", name))
        found = [(word, next(numbers, "")) for word in words for _ in range(word.count("\0"))]
        return [number for word, number in found if word.replace("\0", "#") in self.words]


def _cycles(values: Sequence[str]) -> bool:
    counts = Counter(values)
    return min(counts.values()) > 1 and len(list(groupby(values))) > len(counts)
