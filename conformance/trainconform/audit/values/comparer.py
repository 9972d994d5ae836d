"""Compares two runs' files by their values."""

import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from trainconform.arrays import is_inexact
from trainconform.audit.values.clocks import TIME_PATTERN
from trainconform.audit.values.comparison import Comparison, RunFiles
from trainconform.audit.values.differ import Differ, IgnoredKeys
from trainconform.audit.values.formats.buffers import buffer_of
from trainconform.audit.values.formats.tree import ABSENT, Label, RawBytes
from trainconform.audit.values.identifiers import UUID_PATTERN
from trainconform.audit.values.mismatches import mismatch, unboxed
from trainconform.audit.values.pairs import ValuePair, without_indexes
from trainconform.audit.values.reading import KeyPath, NamedValue, read_entries
from trainconform.audit.values.resume_args import ResumeArgs
from trainconform.audit.values.volatile import VolatileValues
from trainconform.faults.content import Content

_Key = TypeVar("_Key", str, KeyPath)
_Entries = dict[KeyPath, NamedValue]
_MAX_CACHED_VALUES = 100_000
_MAX_KEPT_ELEMENTS = 256


class Comparer:
    def __init__(
        self,
        rtol: float,
        ignore: Sequence[str] = (),
        resume_args: Sequence[str] = (),
        only: Callable[[Any], bool] | None = None,
    ) -> None:
        """`resume_args` may contain placeholders such as `{out}`, which stand for a run's own paths.

        With `only`, just the expected values that it is true of are compared.
        """
        self._only = only
        self._rtol, self._ignores, self._resume_args = rtol, IgnoredKeys(ignore), ResumeArgs(resume_args)
        self._volatile = VolatileValues()
        self._first_names: dict[str, str] = {}
        """For a file whose name changes from run to run, the name that it had first."""
        self._cache: dict[tuple[str, str], _Entries] = {}
        self._cached_values = 0

    def learn(self, first: RunFiles, second: RunFiles) -> Comparison:
        """Learn which values are times or identifiers from two uninterrupted runs, and compare the rest."""
        # Each pass reads the files again, so that only one pair of them is in memory.
        runs, pairs = (first, second), partial(self._pairs, first, second)
        repeats = any(
            _is_computed(pair.expected) and not mismatch(pair.expected, pair.actual, self._rtol)
            for pair in pairs()
        )
        self._volatile.learn(
            (pair for pair in pairs() if mismatch(pair.expected, pair.actual, 0)), runs, repeats
        )
        found = Differ(runs, self._rtol, self._volatile, self._ignores, ResumeArgs(())).compare(pairs())
        if found.differences and all(each.is_scalar and each.name for each in found.differences):
            key = without_indexes(found.differences[0].name)
            if key.strip("*."):
                found.advice = f"if it does not depend on training, give --ignore {shlex.quote(key)}"
        return found

    def compare(self, expected: RunFiles, actual: RunFiles, resumed: bool = False) -> Comparison:
        """`resumed` says that one of the runs was started with `--resume-args`."""
        resume_args = self._resume_args if resumed else ResumeArgs(())
        differ = Differ((expected, actual), self._rtol, self._volatile, self._ignores, resume_args)
        return differ.compare(self._pairs(expected, actual))

    def _pairs(self, expected: RunFiles, actual: RunFiles) -> Iterator[ValuePair]:
        for file, other in _matched(expected.files, actual.files):
            if other not in actual.files:
                yield ValuePair(file, ("<file>",), "", Label("a file"), ABSENT)
            elif file not in expected.files:
                yield ValuePair(file, ("<file>",), "", ABSENT, Label("a file"))
            else:
                known = self._first_names.get(file, file)
                if file != other:
                    self._first_names.setdefault(other, known)
                    yield ValuePair(known, ("<name>",), "", file, other)
                ours, theirs = expected.files[file], actual.files[other]
                if ours == theirs:
                    pairs = _pairs_in(known, *2 * [self._outline(ours, expected.folder)])
                else:
                    pairs = _pairs_in(known, _entries(ours, expected.folder), _entries(theirs, actual.folder))
                yield from (each for each in pairs if not self._only or self._only(each.expected))

    def _outline(self, file: Content, folder: str) -> _Entries:
        """The values of a file that both runs have, without its bulk. Most restarts end on the same files."""
        if (entries := self._cache.get((file.digest, folder))) is None:
            entries = {
                path: NamedValue(name, _without_bulk(value))
                for path, (name, value) in _entries(file, folder).items()
            }
            if self._cached_values + len(entries) <= _MAX_CACHED_VALUES:
                self._cache[file.digest, folder] = entries
                self._cached_values += len(entries)
        return entries


def _entries(file: Content, folder: str) -> _Entries:
    return read_entries(buffer_of(file), folder)


def _without_bulk(value: Any) -> Any:
    if isinstance(value, RawBytes):
        return RawBytes(b"")
    if not isinstance(value, np.ndarray):
        return value
    # A view would keep its whole file.
    return (
        value.copy()
        if value.size <= _MAX_KEPT_ELEMENTS
        else np.broadcast_to(value.flat[:1].copy().reshape(()), value.shape)
    )


def _pairs_in(file: str, ours: _Entries, theirs: _Entries) -> Iterator[ValuePair]:
    unread = [
        each[()].value if () in each and isinstance(each[()].value, RawBytes) else None
        for each in (ours, theirs)
    ]
    if unread.count(None) == 1:
        yield ValuePair(file, (), "", unread[0] or Label("values"), unread[1] or Label("values"))
        return
    for path, match in _matched(ours, theirs):
        name = (ours.get(path) or theirs[match]).name
        if path != match:
            yield ValuePair(file, (*path, "<name>"), name, _spelled(path), _spelled(match))
        expected, actual = ours.get(path), theirs.get(match)
        yield ValuePair(
            file, path, name, expected.value if expected else ABSENT, actual.value if actual else ABSENT
        )


def _matched(ours: Mapping[_Key, Any], theirs: Mapping[_Key, Any]) -> Iterator[tuple[_Key, _Key]]:
    """Pair equal keys. Keys that may differ only in a time or an identifier are paired in order."""
    missing, extra = [key for key in ours if key not in theirs], [key for key in theirs if key not in ours]
    matches = {}
    if len(missing) == len(extra):
        matches = {
            key: match for key, match in zip(missing, extra, strict=True) if _stem(key) == _stem(match)
        }
    yield from ((key, matches.get(key, key)) for key in ours)
    paired = set(matches.values())
    yield from ((key, key) for key in extra if key not in paired)


def _spelled(key: str | KeyPath) -> str:
    steps = (key,) if isinstance(key, str) else key
    return " ".join(f"[{step}]" if isinstance(step, int) else step for step in steps)


def _stem(key: str | KeyPath) -> str:
    text = re.sub(f"{UUID_PATTERN}|{TIME_PATTERN}", "", _spelled(key))
    return re.sub(r"[^\W_]{2,}", lambda word: "" if re.search(r"\d", word[0]) else word[0], text)


def _is_computed(value: Any) -> bool:
    """Whether it looks computed (a tensor, or a float with many digits), unlike a setting."""
    if isinstance(value := unboxed(value), float):
        return float(f"{value:.6g}") != value
    return isinstance(value, RawBytes) or (
        isinstance(value, np.ndarray) and value.size > 2 and is_inexact(value)
    )
