"""Learns from uninterrupted runs which values do not depend on training: times and identifiers."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from trainconform.audit.values import clocks
from trainconform.audit.values.comparison import RunFiles
from trainconform.audit.values.identifiers import are_random_tokens, kind_of_identifier
from trainconform.audit.values.mismatches import unboxed
from trainconform.audit.values.pairs import ValuePair
from trainconform.audit.values.reading import KeyPath

_CLOCK = "a time inside each run"
_DURATION = "a duration"
_RATE = "follows from a duration"
_TOKEN = "a random token"
_MAX_LIST_OF_TIMES = 100_000
_MAX_DURATIONS_TRIED = 16


class VolatileValues:
    def __init__(self) -> None:
        self._reasons: dict[tuple[str, KeyPath], str] = {}
        self._masks: dict[tuple[str, KeyPath], Any] = {}
        """For an array, the elements that the reason covers."""
        self._columns: set[tuple[str, KeyPath, str]] = set()

    def learn(
        self, pairs: Iterable[ValuePair], runs: tuple[RunFiles, RunFiles], training_repeats: bool
    ) -> None:
        """`pairs` are the values that differ between two uninterrupted runs.

        A hash of unseeded weights looks like a random token, so a token counts only if `training_repeats`.
        """
        spans: list[tuple[float, float]] = []
        unexplained = (left for pair in pairs for left in self._learn(pair, runs, training_repeats, spans))
        # Only numbers are kept, so that no tensor stays in memory.
        plain = (
            (pair.place, pair.key, (unboxed(pair.expected), unboxed(pair.actual))) for pair in unexplained
        )
        numbers = [each for each in plain if all(type(value) is float for value in each[2])]
        for place, key, values in numbers:
            if any(clocks.is_rate(values, span, key) for span in spans[-_MAX_DURATIONS_TRIED:]):
                self._reasons[place] = _RATE

    def _learn(
        self,
        pair: ValuePair,
        runs: tuple[RunFiles, RunFiles],
        trusts_tokens: bool,
        spans: list[tuple[float, float]],
    ) -> Iterator[ValuePair]:
        """Yields what it cannot explain."""
        values = unboxed(pair.expected), unboxed(pair.actual)
        reason, mask = _classify(pair, runs)
        if not reason and trusts_tokens and pair.depth == 1 and are_random_tokens(*values):
            reason = "" if _is_explained_by_parts(pair, runs) else _TOKEN
        if reason:
            self._reasons[pair.place] = reason
            self._columns.add(pair.column)
            if mask is not None:
                self._masks[pair.place] = (
                    mask | self._masks.get(pair.place, mask) if self._fits(pair) else mask
                )
            elif reason == _DURATION and all(type(each) is float for each in values):
                spans.append(values)
        elif parts := pair.parts():
            for part in parts:
                if part.expected != part.actual:
                    yield from self._learn(part, runs, trusts_tokens, spans)
        else:
            yield pair

    def _fits(self, pair: ValuePair) -> bool:
        mask = self._masks.get(pair.place)
        return mask is not None and np.shape(pair.expected) == np.shape(pair.actual) == mask.shape

    def reason_to_ignore(
        self, pair: ValuePair, runs: tuple[RunFiles, RunFiles]
    ) -> tuple[str, ValuePair | None]:
        """The reason to ignore the pair, or "", and what is left of it to compare."""
        reason = self._reasons.get(pair.place, "")
        if pair.place in self._masks:
            if not self._fits(pair) or pair.expected.dtype != pair.actual.dtype:
                return "", pair
            kept = ~self._masks[pair.place]
            rest = ValuePair(pair.file, pair.path, pair.name, pair.expected[kept], pair.actual[kept])
            return reason, rest if kept.any() else None
        if not reason and pair.column in self._columns and may_be_a_clock(pair, runs, whole=True):
            # The uninterrupted runs happened to share this row's timestamp, but not those of other rows.
            reason = "a time, as in the other rows"
        if reason and _kind(pair.expected) == _kind(pair.actual):
            return reason, None
        return "", pair


def _kind(value: Any) -> Any:
    """A number may lose its fraction, and a token may be all digits, but neither turns into None."""
    return isinstance(unboxed(value), int | float | str) or type(value)


def _is_explained_by_parts(pair: ValuePair, runs: tuple[RunFiles, RunFiles]) -> bool:
    parts = pair.parts()
    return bool(parts) and all(part.expected == part.actual or _classify(part, runs)[0] for part in parts)


def _classify(pair: ValuePair, runs: tuple[RunFiles, RunFiles]) -> tuple[str, Any]:
    """The reason why the value varies, or "", and for an array a mask of the elements concerned."""
    values = unboxed(pair.expected), unboxed(pair.actual)
    if any(isinstance(each, np.ndarray) for each in values):
        return _classify_arrays(pair, runs)
    samples = list(zip(values, runs, strict=True))
    # Only its dtype tells how coarse a float32 timestamp is.
    if all(clocks.is_timestamp(value, run) for value, run in samples) or (
        isinstance(pair.expected, np.ndarray) and _classify_arrays(pair, runs)[0] == _CLOCK
    ):
        return _CLOCK, None
    kinds = {kind_of_identifier(value, run) for value, run in samples}
    if len(kinds) == 1 and all(kinds):
        return kinds.pop(), None
    return _DURATION if clocks.are_durations(samples, pair.key, pair.unit) else "", None


def _classify_arrays(pair: ValuePair, runs: tuple[RunFiles, RunFiles]) -> tuple[str, Any]:
    first, second = pair.expected, pair.actual
    if not all(isinstance(each, np.ndarray) for each in (first, second)):
        return "", None
    if (first.dtype, first.shape) != (second.dtype, second.shape) or first.dtype.kind not in "iufM":
        return "", None
    if not 0 < first.size <= _MAX_LIST_OF_TIMES:
        return "", None
    unequal = np.asarray(first != second)
    mask = np.asarray(clocks.timestamp_mask(first, runs[0]) & clocks.timestamp_mask(second, runs[1]))
    if (mask & unequal).any():
        return _CLOCK, mask
    if first.itemsize != 8 or first.dtype.kind == "M":
        return "", None
    # In rows of numbers, the columns that differ. Otherwise the whole list.
    mask = np.broadcast_to(unequal.any(axis=0) if first.ndim == 2 else True, first.shape)
    samples = [
        (each, run) for array, run in zip((first, second), runs, strict=True) for each in array[mask].tolist()
    ]
    if samples and all(kind_of_identifier(*sample) for sample in samples):
        return kind_of_identifier(*samples[0]), mask
    return (_DURATION, mask) if samples and clocks.are_durations(samples, pair.key) else ("", None)


def may_be_a_clock(pair: ValuePair, runs: tuple[RunFiles, RunFiles], whole: bool = False) -> bool:
    """A restart may have loaded a timestamp from the killed run, so any time since the first run will do."""
    began, ended = min(run.began for run in runs), max(run.ended for run in runs)
    since = RunFiles({}, began, ended, (), "")
    if _classify(pair, (runs[0], since))[0] in (_CLOCK, _DURATION):
        return True
    differing = [] if whole else [part for part in pair.parts() if part.expected != part.actual]
    return bool(differing) and all(may_be_a_clock(part, runs) for part in differing)
