"""How far a run got, and how much of that a restart lost, in optimizer steps."""

import math
from dataclasses import dataclass

from trainconform.audit.runs import CommandRun
from trainconform.audit.steps.trace import Step, count, steps_by_rank


@dataclass(frozen=True)
class LostWork:
    done: int
    """The steps that were made before the run was stopped."""
    resumed_from: int
    """The steps that the restart did not have to make again."""

    @property
    def steps(self) -> int:
        return max(self.done - self.resumed_from, 0)


def steps_done(run: CommandRun, operations: float = math.inf, seconds: float = math.inf) -> int | None:
    """Its steps by that many file operations, or by that time. None if it reported no steps at all."""
    steps = _first_rank(run)
    return count([x for x in steps if x.operations <= operations and x.seconds <= seconds]) if steps else None


def resumed_from(uninterrupted: CommandRun, restart: CommandRun) -> int | None:
    """The step after which the uninterrupted run had the restart's first weights, or None if it never had."""
    expected, actual = _first_rank(uninterrupted), _first_rank(restart)
    if not actual:
        return count(expected) if expected and restart.status == 0 else None
    index = with_same_weights(expected, actual[0], near=len(expected) - len(actual))
    return None if index is None else count(expected[:index])


def lost_work(
    uninterrupted: CommandRun,
    stopped: CommandRun,
    restart: CommandRun,
    operations: float = math.inf,
    seconds: float = math.inf,
) -> LostWork | None:
    """`stopped` ran from the start, until its end or the given point. It may be `uninterrupted` itself."""
    done, resumed = steps_done(stopped, operations, seconds), resumed_from(uninterrupted, restart)
    return None if done is None or resumed is None else LostWork(done, resumed)


def with_same_weights(steps: list[Step], step: Step, near: int) -> int | None:
    """The index of the step that began with the same weights. A rate of zero makes several, hence `near`."""
    same = [at for at, each in enumerate(steps) if step.weights and each.weights == step.weights]
    return min(same, key=lambda at: abs(at - near), default=None)


def _first_rank(run: CommandRun) -> list[Step]:
    return next(iter(steps_by_rank(run).values()), [])
