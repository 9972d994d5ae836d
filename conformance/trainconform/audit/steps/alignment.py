"""Pairs a restart's steps with those of the uninterrupted run, on one rank."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from trainconform.audit.agent.steps.digests import is_digest
from trainconform.audit.steps.progress import with_same_weights
from trainconform.audit.steps.trace import Pass, State, Step, count


@dataclass(frozen=True)
class Difference:
    role: str
    name: str
    expected: Any
    actual: Any
    """None if the restart has no such value."""


@dataclass(frozen=True)
class Pair:
    """One step in both uninterrupted runs and in the restart."""

    expected: Step
    again: Step
    actual: Step
    first_pass: int = 0
    """Of the uninterrupted runs' passes, the one that matches the restart's first."""

    @property
    def passes(self) -> tuple[Pass, Pass, Pass] | None:
        at = self.first_pass
        if at < min(len(self.expected.passes), len(self.again.passes)) and self.actual.passes:
            return self.expected.passes[at], self.again.passes[at], self.actual.passes[0]
        return None

    @property
    def gradients_differ(self) -> bool:
        return self.expected.gradients != self.actual.gradients

    @property
    def has_same_rows(self) -> bool:
        return bool(self.passes and self.passes[0].rows and self.passes[0].rows == self.passes[2].rows)

    @property
    def batches_differ(self) -> bool:
        expected, again, actual = (each.batch for each in self.passes) if self.passes else (None,) * 3
        return bool(expected and actual) and expected == again != actual and self.gradients_differ


@dataclass(frozen=True)
class Alignment:
    expected: list[Step]
    again: list[Step]
    """A second uninterrupted run. What differs between the two is no evidence."""
    actual: list[Step]
    start: int
    """The index of the uninterrupted run's step that the restart makes first."""
    saved_at: int
    """The save's first file operation."""
    rtol: float

    @property
    def step(self) -> int:
        """The number of steps before the restart."""
        return count(self.expected[: self.start])

    @cached_property
    def pairs(self) -> list[Pair]:
        """The steps that are detailed in all three runs. Empty unless the first is."""
        rows = zip(self.expected[self.start :], self.again[self.start :], self.actual, strict=False)
        pairs = []
        for at, (expected, again, actual) in enumerate(rows):
            if all(each.state and each.stepper == expected.stepper for each in (expected, again, actual)):
                pairs.append(Pair(expected, again, actual, 0 if at else self._first_pass()))
            elif not at:
                break
        return pairs

    def _first_pass(self) -> int:
        """Above 0 if the save came in the middle of a gradient accumulation."""
        passes, actual = self.expected[self.start].passes, self.actual[0].passes
        same = [
            at for at, each in enumerate(passes) if actual and each.batch and each.batch == actual[0].batch
        ]
        before_save = sum(each.operations <= self.saved_at for each in passes)
        return same[0] if len(same) == 1 else before_save if before_save < len(passes) else 0

    def differences(self, holder: str, expected: State, again: State, actual: State) -> list[Difference]:
        if holder not in actual:
            return []
        found = []
        for key, value in expected.get(holder, {}).items():
            (role, _, name), other, theirs = (
                key.partition(":"),
                again.get(holder, {}).get(key),
                actual[holder],
            )
            if value is None or other is None:
                continue
            # An optimizer makes its slots in its first step.
            is_missing = (
                role == "slot" and key not in theirs and bool(self.rtol or self.is_same(value, other))
            )
            if is_missing or (self.is_same(value, other) and not self.is_same(value, theirs.get(key, value))):
                found.append(Difference(role, name, value, theirs.get(key)))
        return found

    def at_step(self, holder: str, pair: Pair) -> list[Difference]:
        return self.differences(holder, pair.expected.state, pair.again.state, pair.actual.state)

    def is_same(self, expected: Any, actual: Any) -> bool:
        if actual is None or is_digest(expected) or is_digest(actual):
            return actual is None or expected == actual or bool(self.rtol)
        if isinstance(expected, str) or isinstance(actual, str):
            return bool(expected == actual)
        return math.isclose(expected, actual, rel_tol=self.rtol) or (
            math.isnan(expected) and math.isnan(actual)
        )


def align(
    expected: list[Step], again: list[Step], actual: list[Step], save: tuple[int, int], rtol: float
) -> Alignment | None:
    """`save` has the first and last file operation of the save that the restart resumed from."""
    if not actual:
        return None
    first, last = (sum(each.operations <= at for each in expected) for at in save)
    # A save in the background lags behind the step that it holds, so the weights are the better witness.
    same = with_same_weights(expected, actual[0], near=first)
    if same is None and first != last:
        return None
    starts = [each for each in dict.fromkeys([same, first]) if each is not None]
    found = [Alignment(expected, again, actual, each, save[0], rtol) for each in starts]
    if not found[0].pairs:
        return None
    # Weights that were not loaded, or came from another file, match the wrong step. Then little else does.
    return min((each for each in found if each.pairs), key=lambda each: (not each.start, _mismatches(each)))


def _mismatches(alignment: Alignment) -> int:
    pair = alignment.pairs[0]
    return sum(bool(alignment.at_step(holder, pair)) for holder in pair.expected.state) + pair.batches_differ
