"""A value from two runs, and how a pair of strings splits into pairs of words."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from trainconform.audit.values.clocks import TIME_PATTERN
from trainconform.audit.values.formats.texts import as_number
from trainconform.audit.values.identifiers import ADDRESS_PATTERN, UUID_PATTERN
from trainconform.audit.values.reading import KeyPath

_NUMBER = r"(?:(?<!\w)-)?\d+(?:\.\d+)?(?:[eE][-+]\d+)?"
_SPLITTERS = (
    re.compile(rf"((?:{TIME_PATTERN}|[^\s,;=()\[\]{{}}])+)"),
    re.compile(rf"({UUID_PATTERN}|{ADDRESS_PATTERN}|{TIME_PATTERN}|{_NUMBER}|[^\W\d_]+)"),
)
_MAX_SPLIT = 100_000
_WORD = re.compile(r"[^\W\d]\w*")


@dataclass(frozen=True)
class ValuePair:
    """The same value in two runs."""

    file: str
    path: KeyPath
    name: str
    expected: Any
    actual: Any
    depth: int = 0
    """How often a string was split to get here."""
    unit: str = ""
    """The word after it, in a text."""

    @property
    def place(self) -> tuple[str, KeyPath]:
        return self.file, self.path

    @property
    def column(self) -> tuple[str, KeyPath, str]:
        """A key that is the same for one field in all rows of a log."""
        return self.file, tuple(0 if isinstance(step, int) else step for step in self.path), self.general_name

    @property
    def general_name(self) -> str:
        return without_indexes(self.name)

    @property
    def key(self) -> str:
        """The last part of its name that is not an index."""
        return next((word for word in reversed(self.name.split(".")) if not word.isdecimal()), "")

    def parts(self) -> list["ValuePair"]:
        """Split two strings with the same punctuation into words, or two words into numbers and letters."""
        if not (isinstance(self.expected, str) and isinstance(self.actual, str)) or self.depth > 1:
            return []
        if max(len(self.expected), len(self.actual)) > _MAX_SPLIT:
            return []
        ours, theirs = (_SPLITTERS[self.depth].split(each) for each in (self.expected, self.actual))
        return list(self._parts(ours[1::2], theirs[1::2])) if ours[::2] == theirs[::2] else []

    def _parts(self, ours: list[str], theirs: list[str]) -> Iterator["ValuePair"]:
        name = self.name
        for index, texts in enumerate(zip(ours, theirs, strict=True)):
            numbers = [as_number(text) for text in texts]
            expected, actual = (
                texts if None in numbers or (numbers[0] == numbers[1] and texts[0] != texts[1]) else numbers
            )
            unit = ours[index + 1].rstrip(".") if index + 1 < len(ours) else self.unit
            path = (*self.path, f"<part {index}>")
            yield replace(
                self, path=path, name=name, expected=expected, actual=actual, depth=self.depth + 1, unit=unit
            )
            # What follows is named after the last word that both have.
            if texts[0] == texts[1] and _WORD.fullmatch(word := texts[0].strip("'\":")):
                name = f"{self.name}.{word}".lstrip(".")


def without_indexes(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def words_of(text: str) -> list[Any]:
    """Its numbers, times and runs of letters."""
    return [word if (number := as_number(word)) is None else number for word in _SPLITTERS[1].findall(text)]
