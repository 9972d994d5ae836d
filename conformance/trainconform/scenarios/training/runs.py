"""One start of a job, as the probe saw it, and whether a restart took up where it ended."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from trainconform.backend import Arrays, Plan
from trainconform.harness.expect import (
    expect,
    expect_same_bits,
    same_bits,
)
from trainconform.harness.verdict import Violation
from trainconform.scenarios.training.probe import End, Update
from trainconform.scenarios.training.step_faults import Struck

T = TypeVar("T")


@dataclass(frozen=True)
class Run:
    """One start of a job, as the probe saw it."""

    plan: Plan
    events: list[Any]
    end: End
    seconds: float

    def all(self, kind: type[T]) -> list[T]:
        return [event for event in self.events if isinstance(event, kind)]

    @property
    def updates(self) -> list[Update]:
        return self.all(Update)

    @property
    def struck(self) -> list[Any]:
        """What the run's fault reported."""
        return [event.detail for event in self.all(Struck)]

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
    """The restart went on from one of `steps`, with the weights that the earlier run had there."""
    first = restart.updates[0] if restart.updates else None
    began = "it made no update" if first is None else f"step {first.done}"
    expect(
        first and first.done in steps,
        "where the restart begins",
        f"step {' or '.join(map(str, steps))}",
        began,
    )
    first = restart.updates[0]
    expect_weights_of_step(first.weights, earlier, first.done, "weights that the restart begins with")
    return first.done


def expect_weights_of_step(found: Arrays, run: Run, step: int, subject: str) -> None:
    due = run.weights_at(step)
    # A run that died in the save never showed us the weights of that step.
    if due is None or same_bits(found, due):
        return
    for other in range(len(run.updates) + run.updates[0].done + 1):
        if same_bits(found, run.weights_at(other) or {}):
            raise Violation(subject, f"those of step {step}", f"those of step {other}")
    expect_same_bits(found, due, subject)
