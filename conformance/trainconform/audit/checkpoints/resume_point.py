"""Finds the save that a restart resumed from, by the checkpoint that it read and what it wrote next."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from trainconform.audit.checkpoints.layout import Layout, SavedFile
from trainconform.audit.checkpoints.saves import Save
from trainconform.audit.runs import CommandRun
from trainconform.audit.values.formats.buffers import buffer_of, digest_of
from trainconform.audit.values.formats.tree import RawBytes
from trainconform.audit.values.reading import read_values
from trainconform.faults.content import Content
from trainconform.faults.history import History, Kind

_HEADER_BYTES = 256
# A whole number that starts above this is a Unix time, which rises in a restart whatever its step.
_CLOCK = 10**9


@dataclass(frozen=True)
class ResumePoint:
    save: int
    """The save's number, or 0 if the restart started over."""
    loaded: list[str]
    """The checkpoint's files that it read."""
    why: str = ""
    is_assumed: bool = False
    """Nothing that it wrote shows whether it went on from that save."""

    def __str__(self) -> str:
        return f"from save {self.save}" if self.save else f"from the start: {self.why}"


@dataclass(frozen=True)
class _Fingerprint:
    key: Hashable
    size: int
    count: float | None
    """The value, if it is a whole number."""


class ResumePointFinder:
    def __init__(self, layout: Layout, saves: list[Save], saves_vary: bool) -> None:
        self._layout, self._total, self._saves_vary = layout, len(saves), saves_vary
        self._baseline: dict[str, dict[int, SavedFile]] = defaultdict(dict)
        for save in saves:
            for each in save.needed(layout):
                if not each.version.is_link:
                    self._baseline[each.family][save.number] = each
        self._values: dict[str, dict[str, _Fingerprint]] = {}

    def find(self, restart: CommandRun) -> ResumePoint:
        history, family = restart.history, self._layout.names.family
        rolled_back = self._end_of_rollback(history)
        written = [
            each
            for each in self._layout.saved_files(history)
            if each.family in self._baseline and not (each.version.base.size and each.finished < rolled_back)
        ]
        mains = [each for each in written if each.family == self._layout.main]
        # It did not resume from files that it opens after its first save, as rotation may.
        opened = [name for name, at in history.reads.items() if not mains or at <= mains[0].finished]
        found = {name: self._saves_in(name, history.start[name].content) for name in opened}
        loaded = [name for name in opened if found[name] or family(name) in self._baseline]
        if not loaded and not history.partial:
            return ResumePoint(0, loaded, "it read no checkpoint")
        read = {number for numbers in found.values() for number in numbers}
        if not mains:
            newest = max(read, default=self._total if restart.status == 0 else 0)
            return ResumePoint(newest, loaded, "it saved nothing")
        first = {each.family: each for each in reversed(written)}
        if (number := self._next_save(first, read, len(mains))) is None:
            return ResumePoint(max(read, default=1), loaded, is_assumed=not self._is_past_the_last(first))
        if number in read and number - 1 not in read and number > 1:
            return ResumePoint(number, loaded)  # it saves again as it starts
        why = (f"it read {loaded[-1]}, and then" if loaded else "it") + " made the first save again"
        return ResumePoint(min(number - 1, max(read, default=self._total)), loaded, why)

    def identify(self, main: SavedFile) -> set[int]:
        """The saves that a version of the main file may be."""
        family, content = main.family, main.version.content
        found = self._by_content(family, content) or self._by_tensors(family, content)
        return found or self._by_counters(family, content) or self._by_header(family, content)

    def recognizes(self, history: History) -> bool:
        """Whether any save of another uninterrupted run can be told from the others."""
        return any(
            (each.family == self._layout.main and self.identify(each)) or self._hints({each.family: each})
            for each in self._layout.saved_files(history)
            if each.family in self._baseline
        )

    def _end_of_rollback(self, history: History) -> int:
        """The operation that deletes a journal that it read. Earlier writes are a rollback, as in SQLite."""
        family, operations = self._layout.names.family, enumerate(history.operations)
        journals = {name for name in history.reads if family(name) not in self._layout.permanent}
        return next((at for at, each in operations if each.kind == Kind.REMOVE and each.name in journals), 0)

    def _saves_in(self, name: str, content: Content) -> set[int]:
        """The saves whose main file this is. As a backup or a hard link, it may have another name."""
        main, family = self._layout.main, self._layout.names.family(name)
        if same := self._by_content(main, content):
            return same
        if family == main:
            return self._by_name(main, name) or self._by_counters(main, content)
        is_like = any(
            0.8 * each.size < content.size < 1.25 * each.size for each in self._baseline[main].values()
        )
        return self._by_counters(main, content) if is_like and family not in self._baseline else set()

    def _next_save(self, first: dict[str, SavedFile], read: set[int], made: int) -> int | None:
        """The number of the baseline save that corresponds to the restart's first save, if that shows."""
        main, newest = first[self._layout.main], max(read, default=0)
        by_count = 0 if self._saves_vary else self._total - made + 1
        if by_count == 1 and self._starts_over(first):
            return 1
        if same := self._by_content(main.family, main.version.content):
            return min((each for each in same if each > newest), default=max(same))
        if by_count - 1 in read:
            return by_count
        # With no count to go by: the weights may carry on, while every counter has begun again.
        if self._saves_vary and newest > 1 and self._counts_from_the_start(first):
            return 1
        if same := self._by_tensors(main.family, main.version.content):
            return min((each for each in same if each > newest), default=max(same))
        hints = self._hints(first)
        if hints:
            return by_count if by_count in hints else max(hints)
        # The format is unknown, and its bytes differ.
        if self._saves_vary:
            return max(self._by_header(main.family, main.version.content), default=None)
        if not read:
            return max(by_count, 1)
        # One save more than were left is the one that it makes as it starts.
        return newest + 1 if by_count in read else None

    def _is_past_the_last(self, first: dict[str, SavedFile]) -> bool:
        return any(
            count > max(counts) and min(counts) < _CLOCK
            for each in first.values()
            for count, counts in self._counters(each.family, each.version.content)
        )

    def _hints(self, first: dict[str, SavedFile]) -> set[int]:
        """The saves that the files' counters and names suggest."""
        return {
            number
            for each in first.values()
            for number in self._by_counters(each.family, each.version.content)
            | self._by_name(each.family, each.name)
        }

    def _counts_from_the_start(self, first: dict[str, SavedFile]) -> bool:
        has_counter = any(self._by_counters(each.family, each.version.content) for each in first.values())
        return has_counter and self._hints(first) == {1}

    def _starts_over(self, first: dict[str, SavedFile]) -> bool:
        """For a restart that saves as often as an uninterrupted run. It may have loaded only the weights."""
        if hints := self._hints(first):
            return 1 in hints
        return not all(
            any(
                baseline.version.content == each.version.content
                for baseline in self._baseline[family].values()
            )
            for family, each in first.items()
        )

    def _by_content(self, family: str, content: Content) -> set[int]:
        baseline = self._baseline[family]
        same = {number for number, each in baseline.items() if each.version.content == content}
        return same if len(same) < len(baseline) or self._total == 1 else set()

    def _by_name(self, family: str, name: str) -> set[int]:
        same = {number for number, each in self._baseline[family].items() if each.name == name}
        return same if len(same) == 1 else set()

    def _columns(self, family: str, content: Content) -> list[tuple[_Fingerprint, dict[int, _Fingerprint]]]:
        """Each value in `content` that changes between saves, with its value in every baseline save."""
        baseline = {
            number: self._values_of(each.version.content) for number, each in self._baseline[family].items()
        }
        columns = [
            (value, {number: values[name] for number, values in baseline.items()})
            for name, value in self._values_of(content).items()
            if all(name in values for values in baseline.values())
        ]
        return [
            (value, column) for value, column in columns if len({each.key for each in column.values()}) > 1
        ]

    def _by_tensors(self, family: str, content: Content) -> set[int]:
        """The saves with the same large tensors. The files may differ only in a timestamp."""
        columns = self._columns(family, content)
        largest = max((value.size for value, _ in columns), default=0)
        matches = [
            {number for number, each in column.items() if each.key == value.key}
            for value, column in columns
            if value.size == largest > 1
        ]
        return set.intersection(*matches) if matches else set()

    def _counters(self, family: str, content: Content) -> Iterator[tuple[float, list[float]]]:
        """Each whole number in `content` that rises with every save, and its value in each of them."""
        for value, column in self._columns(family, content):
            counts = [each.count for each in column.values() if each.count is not None]
            rises = len(counts) == len(column) and all(low < high for low, high in pairwise(counts))
            if rises and value.count is not None:
                yield value.count, counts

    def _by_counters(self, family: str, content: Content) -> set[int]:
        """For each counter, the first save that reaches its value in `content`."""
        return {
            list(self._baseline[family])[bisect_left(counts, count)]
            for count, counts in self._counters(family, content)
            if count <= counts[-1]
        }

    def _by_header(self, family: str, content: Content) -> set[int]:
        """The saves with the same value of an integer near the start that rises evenly, as a step does."""
        heads = {
            number: each.version.content.read(_HEADER_BYTES)
            for number, each in self._baseline[family].items()
        }
        head, found = content.read(_HEADER_BYTES), set()
        # Any two numbers are evenly spaced.
        for at in range(0, len(head) - 3, 4) if len(heads) > 2 else ():
            counts = {number: int.from_bytes(each[at : at + 4], "little") for number, each in heads.items()}
            gaps = {high - low for low, high in pairwise(counts.values())}
            if len(gaps) == 1 and min(gaps) > 0:
                found |= {number for number, each in heads.items() if each[at : at + 4] == head[at : at + 4]}
        return found

    def _values_of(self, content: Content) -> dict[str, _Fingerprint]:
        if content.digest not in self._values:
            values = read_values(buffer_of(content))
            self._values[content.digest] = {name: _fingerprint(value) for name, value in values.items()}
        return self._values[content.digest]


def _fingerprint(value: Any) -> _Fingerprint:
    if isinstance(value, RawBytes):
        return _Fingerprint(digest_of(value.data), 1, None)
    if isinstance(value, np.ndarray) and value.size != 1:
        return _Fingerprint(digest_of(value), value.size, None)
    value = value.item() if isinstance(value, np.ndarray) else value
    is_whole = type(value) is int or (type(value) is float and value.is_integer())
    return _Fingerprint(repr(value), 1, value if is_whole else None)
