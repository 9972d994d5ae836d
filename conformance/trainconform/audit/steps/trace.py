"""The optimizer steps of one run, as agent/steps/watcher.py reports them."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import msgspec

from trainconform.audit.runs import CommandRun

State = dict[str, dict[str, Any]]
"""By holder, and then by "role:name": a number, or a tensor's digest."""


@dataclass(frozen=True)
class Holder:
    """An object of the job that holds training state."""

    kind: str
    """model, module (one that no optimizer trains), optimizer, scheduler, scaler, generator, copy (of the
    weights), average (a copy with a state_dict) or object (anything else with one)."""
    type: str
    place: str
    is_near_weights: bool = False
    getter: str = ""
    """For a generator, the method or attribute that gives its state."""


@dataclass
class Pass:
    """One forward and backward pass. The state is from before it."""

    state: State
    random: dict[str, str]
    pending: list[str]
    """The optimizers whose parameters already had gradients."""
    batch: str | None = None
    """The digest of the model's input. If it is None, the state is from after the forward pass."""
    rows: str | None = None
    """The digest of the indices that a data loader gave last."""
    has_workers: bool = False
    earliest: State = field(default_factory=dict)
    """The state before any module was called."""
    operations: int = 0


@dataclass
class Step:
    """The state is from before the update. A step that is not detailed has none."""

    rank: int
    optimizer: str
    """The same for an optimizer in every run."""
    weights: str | None
    state: State = field(default_factory=dict)
    holders: dict[str, Holder] = field(default_factory=dict)
    stepper: str = ""
    """The optimizer's name among the holders."""
    numbers: dict[str, int | float] = field(default_factory=dict)
    """The script's own variables, as the step began."""
    called: list[str] = field(default_factory=list)
    """The modules that were called since the previous step."""
    loop: str = ""
    """The library that runs the training loop, if any."""
    gradients: str = ""
    drawn: dict[str, list[str]] = field(default_factory=dict)
    """For each generator, the phases that changed it since the previous step."""
    trail: dict[str, list[str]] = field(default_factory=dict)
    """Each generator's states since the previous step."""
    sizes: dict[str, int | None] = field(default_factory=dict)
    passes: list[Pass] = field(default_factory=list)
    operations: int = 0
    seconds: float = 0.0


def steps_by_rank(run: CommandRun) -> dict[int, list[Step]]:
    passes: dict[int, list[Pass]] = defaultdict(list)
    found: dict[int, list[tuple[int, Step]]] = defaultdict(list)
    for event in run.events:
        if run.is_cut and event.operations >= len(run.history.operations):
            break  # how far it got after its last save is chance
        if event.kind == "pass":
            passes[event.pid].append(msgspec.convert(event.data | {"operations": event.operations}, Pass))
        elif event.kind == "step":
            step = msgspec.convert(event.data, Step)
            step.passes, step.operations, step.seconds = (
                passes.pop(event.pid, []),
                event.operations,
                event.seconds,
            )
            found[step.rank].append((event.pid, step))
    # Processes that train side by side without ranks cannot be told apart from one run to the next.
    return {
        rank: [step for _, step in steps]
        for rank, steps in sorted(found.items())
        if len(list(groupby(pid for pid, _ in steps))) == len({pid for pid, _ in steps})
    }


def count(steps: list[Step]) -> int:
    """As the job would count them: where several optimizers take turns, the steps of the busiest."""
    optimizers = [each.optimizer for each in steps]
    return max(map(optimizers.count, set(optimizers)), default=0)
