"""Judges each pair of values: equal, passed over for a reason, or a difference."""

import fnmatch
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from trainconform.audit.values import clocks
from trainconform.audit.values.comparison import Comparison, Difference, Produced
from trainconform.audit.values.evidence import Evidence, may_be_a_clock
from trainconform.audit.values.flags import Flags
from trainconform.audit.values.mismatches import mismatch, unboxed
from trainconform.audit.values.pairing import Pair, words_of
from trainconform.audit.values.reading import Path
from trainconform.audit.values.tree import ABSENT, Label, Raw
from trainconform.harness.expect import brief

_FEW_WORDS = 64
"""Up to this many letters with no number, such as "status: done", are no result."""


class Ignores:
    """The keys of `--ignore`. One matches a file, whole parts of a dotted name, or both as in a report."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._patterns = {key: re.compile("|".join(_spellings(key))) for key in keys}
        self.unused = list(self._patterns)

    def covering(self, pair: Pair) -> str:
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


class Tally:
    """One comparison."""

    def __init__(
        self, runs: tuple[Produced, Produced], rtol: float, evidence: Evidence, ignores: Ignores, flags: Flags
    ) -> None:
        self._runs, self._rtol = runs, rtol
        self._evidence, self._ignores, self._flags = evidence, ignores, flags
        self._ignored: dict[tuple[str, str, str], str] = {}
        self._as_bytes: dict[str, None] = {}
        self._holders_of_flags: set[tuple[str, Path]] = set()
        self._compared = self._letters = 0

    def of(self, pairs: Iterable[Pair]) -> Comparison:
        found = [(pair, difference) for pair in pairs if (difference := self._judge(pair))]
        return Comparison(
            # A list of arguments that was empty is no longer so once it holds the flag.
            [each for pair, each in found if pair.place not in self._holders_of_flags],
            [f"{file}{', ' if name else ''}{name}: {why}" for (file, _, why), name in self._ignored.items()],
            list(self._as_bytes),
            self._compared if self._letters > _FEW_WORDS else 0,
            list(self._ignores.unused),
        )

    def _judge(self, pair: Pair) -> Difference | None:
        found = mismatch(pair.expected, pair.actual, self._rtol)
        if key := self._ignores.covering(pair):
            reason, rest = f"--ignore {key}", None
        elif found and self._flags.explain(pair.name, unboxed(pair.expected), unboxed(pair.actual)):
            reason, rest = "records --resume-args", None
            if pair.expected is ABSENT:
                self._holders_of_flags.add((pair.file, pair.path[:-1]))
        else:
            reason, rest = self._evidence.excuse(pair, self._runs)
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
        is_scalar = not isinstance(pair.expected, Raw) and np.size(pair.expected) == 1
        return Difference(pair.file, pair.name, *found, is_scalar, may_be_a_clock(rest, self._runs))

    def _judge_parts(self, pair: Pair, parts: list[Pair]) -> Difference | None:
        if not (found := list(filter(None, map(self._judge, parts)))):
            return None
        how = found[0].how
        if not pair.depth:
            is_short = max(len(pair.expected), len(pair.actual)) <= _FEW_WORDS
            how = f"{pair.actual!r}, not {pair.expected!r}" if is_short else f"{how}, in {brief(pair.actual)}"
        relative, are_clocks = (
            max(each.relative for each in found),
            all(each.may_be_a_clock for each in found),
        )
        name = pair.name if "<name>" in pair.path else found[0].name
        return Difference(pair.file, name, how, relative, True, are_clocks)

    def _count(self, pair: Pair) -> None:
        value = unboxed(pair.expected)
        if isinstance(value, Raw):
            self._as_bytes[pair.file] = None
        is_empty = isinstance(value, np.ndarray) and not value.size
        if is_empty or value is ABSENT or isinstance(value, Label) or "<name>" in pair.path:
            return
        self._compared += 1
        if self._letters <= _FEW_WORDS:
            self._letters += self._weight(value)

    def _weight(self, value: Any) -> int:
        """A number is a result by itself, unless it is a coarse clock's reading that both runs share."""
        if value is None or isinstance(value, bool) or clocks.is_reading(value, self._runs[0]):
            return 0
        if isinstance(value, str):
            words = words_of(value[:10_000])
            return len(value) if words == [value] else sum(map(self._weight, words))
        return _FEW_WORDS + 1
