"""From which save a restart went on: decided by which checkpoint it read, and by what it then wrote."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import xxhash

from trainconform.audit.layout import Layout, Written
from trainconform.audit.runs import CommandRun
from trainconform.audit.saves import Save
from trainconform.audit.values.reading import Raw, read_values
from trainconform.faults.content import Content
from trainconform.faults.history import History, Kind


@dataclass(frozen=True)
class Progress:
    number: int
    """Of the save from which it went on. 0 is the start."""
    loaded: list[str]
    """The checkpoint's files that it read."""
    why: str = ""

    def __str__(self) -> str:
        return f"from save {self.number}" if self.number else f"from the start: {self.why}"


@dataclass(frozen=True)
class _Value:
    key: Hashable
    size: int
    count: float | None
    """If it is a whole number."""


class Tracker:
    def __init__(self, layout: Layout, saves: list[Save], saves_vary: bool) -> None:
        self._layout, self._total, self._saves_vary = layout, len(saves), saves_vary
        self._plain: dict[str, dict[int, Written]] = defaultdict(dict)
        for save in saves:
            for each in save.needed(layout):
                if not each.version.is_link:
                    self._plain[each.family][save.number] = each
        self._values: dict[str, dict[str, _Value]] = {}

    def progress(self, restart: CommandRun) -> Progress:
        history, family = restart.history, self._layout.names.family
        repaired = self._end_of_repair(history)
        written = [
            each
            for each in self._layout.written(history)
            if each.family in self._plain and not (each.version.base.size and each.finished < repaired)
        ]
        mains = [each for each in written if each.family == self._layout.main]
        # What it opens after its first save, as a rotation may, is not what it went on from.
        opened = [name for name, at in history.reads.items() if not mains or at <= mains[0].finished]
        found = {name: self._saves_in(name, history.start[name].content) for name in opened}
        loaded = [name for name in opened if found[name] or family(name) in self._plain]
        if not loaded and not history.partial:
            return Progress(0, loaded, "it read no checkpoint")
        read = {number for numbers in found.values() for number in numbers}
        if not mains:
            return Progress(
                max(read, default=self._total if restart.status == 0 else 0), loaded, "it saved nothing"
            )
        first = {each.family: each for each in reversed(written)}
        number = self._next_save(first, read, len(mains))
        if number in read and number - 1 not in read and number > 1:
            return Progress(number, loaded)  # it saves again as it starts
        why = (
            f"it read {loaded[-1]}, and then made the first save again"
            if loaded
            else "it made the first save again"
        )
        return Progress(min(number - 1, max(read, default=self._total)), loaded, why)

    def _end_of_repair(self, history: History) -> int:
        """Where it deletes a journal that it has read. Until then it rolls back, as SQLite does."""
        journals = {
            name for name in history.reads if self._layout.names.family(name) not in self._layout.lasting
        }
        removals = (
            at
            for at, each in enumerate(history.operations)
            if each.kind == Kind.REMOVE and each.name in journals
        )
        return next(removals, 0)

    def _saves_in(self, name: str, content: Content) -> set[int]:
        """Whose main file that is. It may have another kind of name, as a backup or a hard link has."""
        main, family = self._layout.main, self._layout.names.family(name)
        if same := self._identical(main, content):
            return same
        if family == main:
            return self._named(main, name) or self._counted(main, content)
        is_like = any(
            0.8 * each.size < content.size < 1.25 * each.size for each in self._plain[main].values()
        )
        return self._counted(main, content) if is_like and family not in self._plain else set()

    def _next_save(self, first: dict[str, Written], read: set[int], made: int) -> int:
        """Which of the uninterrupted run's saves the restart's first one stands for."""
        main, newest = first[self._layout.main], max(read, default=0)
        by_count = 0 if self._saves_vary else self._total - made + 1
        if by_count == 1 and self._begins_again(first):
            return 1
        if same := self._identical(main.family, main.version.content):
            return min((each for each in same if each > newest), default=max(same))
        if by_count - 1 in read:
            return by_count
        if same := self._alike(main.family, main.version.content):
            return min((each for each in same if each > newest), default=max(same))
        signs = self._signs(first)
        if signs:
            return by_count if by_count in signs else max(signs)
        # The format is not known, and its bytes differ.
        return newest + 1 if read else max(by_count, 2 if self._saves_vary else 1)

    def _signs(self, first: dict[str, Written]) -> set[int]:
        """The saves to which the counters and the names point."""
        return {
            number
            for each in first.values()
            for number in self._counted(each.family, each.version.content)
            | self._named(each.family, each.name)
        }

    def _begins_again(self, first: dict[str, Written]) -> bool:
        """For a restart that saves as often as an uninterrupted run. It may have taken the weights alone."""
        if signs := self._signs(first):
            return 1 in signs
        return not all(
            any(plain.version.content == each.version.content for plain in self._plain[family].values())
            for family, each in first.items()
        )

    def _identical(self, family: str, content: Content) -> set[int]:
        plain = self._plain[family]
        same = {number for number, each in plain.items() if each.version.content == content}
        return same if len(same) < len(plain) or self._total == 1 else set()

    def _named(self, family: str, name: str) -> set[int]:
        same = {number for number, each in self._plain[family].items() if each.name == name}
        return same if len(same) == 1 else set()

    def _columns(self, family: str, content: Content) -> list[tuple[_Value, dict[int, _Value]]]:
        """Each of its values that changes from save to save, and what that is in each save."""
        plain = {
            number: self._values_of(each.version.content) for number, each in self._plain[family].items()
        }
        columns = [
            (value, {number: values[name] for number, values in plain.items()})
            for name, value in self._values_of(content).items()
            if all(name in values for values in plain.values())
        ]
        return [
            (value, column) for value, column in columns if len({each.key for each in column.values()}) > 1
        ]

    def _alike(self, family: str, content: Content) -> set[int]:
        """The saves with the same large tensors. A time stamp may be all that differs."""
        columns = self._columns(family, content)
        largest = max((value.size for value, _ in columns), default=0)
        matches = [
            {number for number, each in column.items() if each.key == value.key}
            for value, column in columns
            if value.size == largest > 1
        ]
        return set.intersection(*matches) if matches else set()

    def _counted(self, family: str, content: Content) -> set[int]:
        """For each whole number that rises from save to save, the first save that has reached it."""
        found = set()
        for value, column in self._columns(family, content):
            counts = [each.count for each in column.values() if each.count is not None]
            rises = len(counts) == len(column) and all(low < high for low, high in pairwise(counts))
            if rises and value.count is not None and value.count <= counts[-1]:
                found.add(list(column)[bisect_left(counts, value.count)])
        return found

    def _values_of(self, content: Content) -> dict[str, _Value]:
        if content.digest not in self._values:
            values = read_values(content.read())
            self._values[content.digest] = {name: _summary(value) for name, value in values.items()}
        return self._values[content.digest]


def _summary(value: Any) -> _Value:
    if isinstance(value, Raw):
        return _Value(xxhash.xxh3_128_digest(value.data), 1, None)
    if isinstance(value, np.ndarray) and value.size != 1:
        return _Value(xxhash.xxh3_128_digest(value.tobytes()), value.size, None)
    value = value.item() if isinstance(value, np.ndarray) else value
    is_whole = type(value) is int or (type(value) is float and value.is_integer())
    return _Value(repr(value), 1, value if is_whole else None)
