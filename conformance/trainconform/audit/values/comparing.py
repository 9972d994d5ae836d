"""Compares two runs' files by their values."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from trainconform.audit.values.clocks import TIME_PATTERN
from trainconform.audit.values.comparison import Comparison, File, Produced
from trainconform.audit.values.evidence import Evidence
from trainconform.audit.values.flags import Flags
from trainconform.audit.values.identifiers import UUID_PATTERN
from trainconform.audit.values.mismatches import is_inexact, mismatch, unboxed
from trainconform.audit.values.pairing import Pair, without_indexes
from trainconform.audit.values.reading import NamedValue, Path, read_entries
from trainconform.audit.values.tally import Ignores, Tally
from trainconform.audit.values.tree import ABSENT, Label, Raw

__all__ = ["Comparer", "is_inexact"]

_Key = TypeVar("_Key", str, Path)
_Entries = dict[Path, NamedValue]
_MOST_KEPT_BYTES = 256 << 20


class Comparer:
    def __init__(self, rtol: float, ignore: Sequence[str] = (), resume_words: Sequence[str] = ()) -> None:
        """The words may hold placeholders such as `{out}`, which stand for a path in a run's folder."""
        self._rtol, self._ignores, self._flags = rtol, Ignores(ignore), Flags(resume_words)
        self._evidence = Evidence()
        self._first_names: dict[str, str] = {}
        """For a file whose name changes from run to run, the name under which it is known."""
        self._kept: dict[tuple[str, str], _Entries] = {}
        self._kept_bytes = 0

    def learn(self, first: Produced, second: Produced) -> Comparison:
        """Note what differs between two uninterrupted runs as clocks and identifiers do. Give the rest."""
        runs, pairs = (first, second), list(self._pairs(first, second))
        repeats = any(
            _is_computed(pair.expected) and not mismatch(pair.expected, pair.actual, self._rtol)
            for pair in pairs
        )
        self._evidence.learn(
            [pair for pair in pairs if mismatch(pair.expected, pair.actual, 0)], runs, repeats
        )
        found = Tally(runs, self._rtol, self._evidence, self._ignores, Flags(())).of(pairs)
        if found.differences and all(each.is_scalar and each.name for each in found.differences):
            key = without_indexes(found.differences[0].name)
            if key.strip("*."):
                found.advice = f"if training does not decide it, give --ignore {shlex.quote(key)}"
        return found

    def compare(self, expected: Produced, actual: Produced, resumed: bool = False) -> Comparison:
        """With `resumed`, `actual` was started with the words of `--resume-args`."""
        flags = self._flags if resumed else Flags(())
        tally = Tally((expected, actual), self._rtol, self._evidence, self._ignores, flags)
        return tally.of(self._pairs(expected, actual))

    def _pairs(self, expected: Produced, actual: Produced) -> Iterator[Pair]:
        for file, other in _matched(expected.files, actual.files):
            if other not in actual.files:
                yield Pair(file, ("<file>",), "", Label("a file"), ABSENT)
            elif file not in expected.files:
                yield Pair(file, ("<file>",), "", ABSENT, Label("a file"))
            else:
                known = self._first_names.get(file, file)
                if file != other:
                    self._first_names.setdefault(other, known)
                    yield Pair(known, ("<name>",), "", file, other)
                ours = theirs = self._entries(expected.files[file], expected.folder, keep=True)
                if expected.files[file].digest != actual.files[other].digest:
                    theirs = self._entries(actual.files[other], actual.folder, keep=False)
                yield from _pairs_in(known, ours, theirs)

    def _entries(self, file: File, folder: str, keep: bool) -> _Entries:
        """Each restart is compared with the same few files, so those are read once."""
        if (entries := self._kept.get((file.digest, folder))) is None:
            data = file.read()
            entries = read_entries(data, folder)
            if keep and self._kept_bytes + len(data) <= _MOST_KEPT_BYTES:
                self._kept[file.digest, folder] = entries
                self._kept_bytes += len(data)
        return entries


def _pairs_in(file: str, ours: _Entries, theirs: _Entries) -> Iterator[Pair]:
    unread = [
        each[()].value if () in each and isinstance(each[()].value, Raw) else None for each in (ours, theirs)
    ]
    if unread.count(None) == 1:
        yield Pair(file, (), "", unread[0] or Label("values"), unread[1] or Label("values"))
        return
    for path, twin in _matched(ours, theirs):
        name = (ours.get(path) or theirs[twin]).name
        if path != twin:
            yield Pair(file, (*path, "<name>"), name, _spelled(path), _spelled(twin))
        expected, actual = ours.get(path), theirs.get(twin)
        yield Pair(
            file, path, name, expected.value if expected else ABSENT, actual.value if actual else ABSENT
        )


def _matched(ours: Mapping[_Key, Any], theirs: Mapping[_Key, Any]) -> Iterator[tuple[_Key, _Key]]:
    """Names that may hold a time or an identifier are paired by their order, and then compared as values."""
    missing, extra = [key for key in ours if key not in theirs], [key for key in theirs if key not in ours]
    twins = {}
    if len(missing) == len(extra):
        twins = {key: twin for key, twin in zip(missing, extra, strict=True) if _stem(key) == _stem(twin)}
    yield from ((key, twins.get(key, key)) for key in ours)
    paired = set(twins.values())
    yield from ((key, key) for key in extra if key not in paired)


def _spelled(key: str | Path) -> str:
    return (
        key
        if isinstance(key, str)
        else " ".join(f"[{step}]" if isinstance(step, int) else step for step in key)
    )


def _stem(key: str | Path) -> str:
    text = re.sub(f"{UUID_PATTERN}|{TIME_PATTERN}", "", _spelled(key))
    return re.sub(r"[^\W_]{2,}", lambda word: "" if re.search(r"\d", word[0]) else word[0], text)


def _is_computed(value: Any) -> bool:
    """A tensor or a number of many digits, as opposed to a setting."""
    if isinstance(value := unboxed(value), float):
        return float(f"{value:.6g}") != value
    return isinstance(value, Raw) or (isinstance(value, np.ndarray) and value.size > 2 and is_inexact(value))
