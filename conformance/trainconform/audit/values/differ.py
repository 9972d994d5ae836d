"""Decides whether each pair of values is equal, ignored for a reason, or different."""

import fnmatch
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from trainconform.audit.values import clocks
from trainconform.audit.values.comparison import Comparison, RunFiles, ValueDifference
from trainconform.audit.values.formats.tree import ABSENT, Label, RawBytes
from trainconform.audit.values.mismatches import mismatch, unboxed
from trainconform.audit.values.pairs import ValuePair, words_of
from trainconform.audit.values.reading import KeyPath
from trainconform.audit.values.resume_args import ResumeArgs
from trainconform.audit.values.volatile import VolatileValues, may_be_a_clock
from trainconform.harness.expect import brief

_FEW_WORDS = 64
"""A text with no number and up to this many letters, such as "status: done", does not count as a result."""


class IgnoredKeys:
    """The keys of `--ignore`. A key matches a file, whole parts of a dotted name, or "file, name"."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._patterns = {key: re.compile("|".join(_spellings(key))) for key in keys}
        self.unused = list(self._patterns)

    def matching(self, *names: str) -> str:
        """The first key that matches one of the names, or ""."""
        return next((key for key, each in self._patterns.items() if any(map(each.match, names))), "")

    def covering(self, pair: ValuePair) -> str:
        if not self._patterns:
            return ""
        names = pair.name, pair.file, pair.file.rpartition("/")[2], f"{pair.file}, {pair.name}"
        keys = [
            key for key, pattern in self._patterns.items() if any(map(pattern.match, filter(None, names)))
        ]
        # Strings that are equal are not split into their named parts.
        text = pair.expected if isinstance(pair.expected, str) else ""
        self.unused = [key for key in self.unused if key not in keys and key not in text]
        return keys[0] if keys else ""


def _spellings(key: str) -> Iterator[str]:
    for spelling in (key, key.replace("[", "[[]")):
        yield from (fnmatch.translate(shape.format(spelling)) for shape in ("{}", "{}.*", "*.{}", "*.{}.*"))


class Differ:
    """Holds the state of one comparison."""

    def __init__(
        self,
        runs: tuple[RunFiles, RunFiles],
        rtol: float,
        volatile: VolatileValues,
        ignores: IgnoredKeys,
        resume_args: ResumeArgs,
    ) -> None:
        self._runs, self._rtol = runs, rtol
        self._volatile, self._ignores, self._resume_args = volatile, ignores, resume_args
        self._ignored: dict[tuple[str, str, str], str] = {}
        self._as_bytes: dict[str, None] = {}
        self._extended_lists: set[tuple[str, KeyPath]] = set()
        self._compared = self._letters = 0

    def compare(self, pairs: Iterable[ValuePair]) -> Comparison:
        found = [(pair.place, difference) for pair in pairs if (difference := self._judge(pair))]
        return Comparison(
            # An empty list of arguments may stop being empty because of --resume-args.
            [each for place, each in found if place not in self._extended_lists],
            [f"{file}{', ' if name else ''}{name}: {why}" for (file, _, why), name in self._ignored.items()],
            list(self._as_bytes),
            self._compared if self._letters > _FEW_WORDS else 0,
            list(self._ignores.unused),
        )

    def _judge(self, pair: ValuePair) -> ValueDifference | None:
        found = mismatch(pair.expected, pair.actual, self._rtol)
        if key := self._ignores.covering(pair):
            reason, rest = f"--ignore {key}", None
        elif found and self._resume_args.explain(pair.name, unboxed(pair.expected), unboxed(pair.actual)):
            reason, rest = "records --resume-args", None
            if pair.expected is ABSENT:
                self._extended_lists.add((pair.file, pair.path[:-1]))
        else:
            reason, rest = self._volatile.reason_to_ignore(pair, self._runs)
        if found and reason:
            # One line stands for a field in all the rows of a log.
            line = pair.file, pair.general_name, reason
            self._ignored[line] = pair.general_name if line in self._ignored else pair.name
        if rest is None:
            return None
        if rest is not pair:
            found = mismatch(rest.expected, rest.actual, self._rtol)
        if found and (parts := pair.parts()):
            return self._judge_parts(pair, parts)
        self._count(rest)
        if not found:
            return None
        is_scalar = not isinstance(pair.expected, RawBytes) and np.size(pair.expected) == 1
        return ValueDifference(pair.file, pair.name, *found, is_scalar, may_be_a_clock(rest, self._runs))

    def _judge_parts(self, pair: ValuePair, parts: list[ValuePair]) -> ValueDifference | None:
        if not (found := list(filter(None, map(self._judge, parts)))):
            return None
        how = found[0].how
        if not pair.depth:
            is_short = max(len(pair.expected), len(pair.actual)) <= _FEW_WORDS
            how = f"{pair.actual!r}, not {pair.expected!r}" if is_short else f"{how}, in {brief(pair.actual)}"
        relative = max(each.relative for each in found)
        are_clocks = all(each.may_be_a_clock for each in found)
        name = pair.name if "<name>" in pair.path else found[0].name
        return ValueDifference(pair.file, name, how, relative, True, are_clocks)

    def _count(self, pair: ValuePair) -> None:
        value = unboxed(pair.expected)
        if isinstance(value, RawBytes):
            self._as_bytes[pair.file] = None
        is_empty = isinstance(value, np.ndarray) and not value.size
        if is_empty or value is ABSENT or isinstance(value, Label) or "<name>" in pair.path:
            return
        self._compared += 1
        if self._letters <= _FEW_WORDS:
            self._letters += self._weight(value)

    def _weight(self, value: Any) -> int:
        """One number is enough to count as a result, unless it is a timestamp that both runs share."""
        if value is None or isinstance(value, bool) or clocks.is_timestamp(value, self._runs[0]):
            return 0
        if isinstance(value, str):
            words = words_of(value[:10_000])
            return len(value) if words == [value] else sum(map(self._weight, words))
        return _FEW_WORDS + 1
