"""The record of one run of a job, and checks on it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from trainconform.backend import Arrays, Hook, Plan
from trainconform.harness.expect import expect, expect_equal, expect_same_bits, same_bits
from trainconform.harness.verdict import Violation
from trainconform.scenarios.training.probe import HookCall, RunEnd, Update
from trainconform.scenarios.training.step_faults import FaultReport

T = TypeVar("T")


@dataclass(frozen=True)
class Run:
    """One start of a job, as the probe saw it."""

    plan: Plan
    events: list[Any]
    end: RunEnd
    seconds: float

    def all(self, kind: type[T]) -> list[T]:
        return [event for event in self.events if isinstance(event, kind)]

    @property
    def updates(self) -> list[Update]:
        return self.all(Update)

    @property
    def last_step(self) -> int:
        """The last step that it began, or 0 if it began none."""
        return self.updates[-1].done + 1 if self.updates else 0

    @property
    def fault_reports(self) -> list[Any]:
        return [event.detail for event in self.all(FaultReport)]

    @property
    def folder(self) -> Path:
        return Path(self.plan.directory)

    def repeats(self, other: "Run") -> bool:
        """Whether the other run had the same weights at this one's last update."""
        return same_bits(self.updates[-1].weights, other.weights_at(self.updates[-1].done) or {})

    def weights_at(self, step: int) -> Arrays | None:
        """The weights that this run had when `step` updates were done."""
        by_step: dict[int, Arrays | None] = {update.done: update.weights for update in self.updates}
        by_step[max(by_step, default=-1) + 1] = self.end.weights
        return by_step.get(step)


def expect_resumed(restart: Run, earlier: Run, *steps: int) -> int:
    """The restart must resume from one of `steps`, with the earlier run's weights at that step."""
    subject, expected = "where the restart begins", f"step {' or '.join(map(str, steps))}"
    expect(restart.updates, subject, expected, "it made no update")
    first = restart.updates[0]
    expect(first.done in steps, subject, expected, f"step {first.done}")
    expect_weights_of_step(first.weights, earlier, first.done, "weights that the restart begins with")
    return first.done


def expect_weights_of_step(found: Arrays, run: Run, step: int, subject: str) -> None:
    expected = run.weights_at(step)
    # A run that died in the save never showed us the weights of that step.
    if expected is None or same_bits(found, expected):
        return
    for other in range(len(run.updates) + run.updates[0].done + 1):
        if same_bits(found, run.weights_at(other) or {}):
            raise Violation(subject, f"those of step {step}", f"those of step {other}")
    expect_same_bits(found, expected, subject)


def expect_hook_calls(calls: list[HookCall], hook: Hook, steps: list[int]) -> None:
    actual = [call.step for call in calls if call.label == hook.label]
    expect_equal(actual, steps, f"steps at which the hook for {hook.label} fired")
