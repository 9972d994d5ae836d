"""A job that trains the wide net and saves it, taken one step at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainconform.backend import Hook, Plan, TrainerPart
from trainconform.backend.part import check_supported, lacks
from trainconform.bench import disk, timed, tree
from trainconform.bench.durability import LEAST_SHARE
from trainconform.bench.job import Failed, Job, result_of, started
from trainconform.bench.session import Session
from trainconform.bench.workloads import NEVER, WideNet
from trainconform.harness.waiting import wait_until
from trainconform.inputs import MIB

SAVE_EVERY = 3
"""So that a step with no save follows the one that a background save overlaps."""
_HOOKS = (Hook("stepped"),)


@dataclass(frozen=True)
class Span:
    seconds: float
    peak: int
    """The job's memory, in bytes."""


@dataclass(frozen=True)
class Step:
    update: Span | None
    """None if the adapter does not tell where the update ends."""
    rest: Span
    """From there to the next step's start, with any save. Or else the whole step."""

    @property
    def seconds(self) -> float:
        return self.rest.seconds + (self.update.seconds if self.update else 0)


class Training:
    """It halts between steps. At first it has built or restored its model, and is about to take a step."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.start = job.advance()
        while self.start.done is None:  # a hook may also fire before training
            later = job.advance()
            self.start = replace(later, seconds=self.start.seconds + later.seconds)
        self.done = self.start.done

    def step(self, meanwhile: Callable[[], object] | None = None, peak: Callable[[], int] = int) -> Step:
        """`peak` gives the memory since its last call."""
        peak()
        update = None
        while (halt := self.job.advance(meanwhile)).done is None:
            earlier = update or Span(0, 0)
            update = Span(earlier.seconds + halt.seconds, max(earlier.peak, peak()))
        if halt.done != self.done + 1:
            raise Failed(f"the adapter's count of updates went from {self.done} to {halt.done} in one step")
        self.done = halt.done
        return Step(update, Span(halt.seconds, peak()))


@contextmanager
def training(session: Session, plan: Plan) -> Iterator[Training]:
    with started(session.remote(TrainerPart), timed.train, plan) as job:
        yield Training(job)


def saving_plan(session: Session, folder: Path, **features: Any) -> Plan:
    """It keeps one checkpoint if it can, and has a hook if that fires between an update and its save."""
    plan = Plan(
        directory=str(folder),
        steps=NEVER,
        net=session.net,
        # No epoch ends, since a framework may do more then.
        samples=4 * SAVE_EVERY * (session.settings.rounds + 3),
        learning_rate=1e-6,
        save_every=SAVE_EVERY,
        **features,
    )
    full: Plan = result_of(session.remote(TrainerPart).watch(_with_extras, plan))
    return full if full.hooks and _hook_precedes_save(session, full) else replace(full, hooks=())


def _with_extras(make_part: Callable[[], TrainerPart], plan: Plan) -> Plan:
    part = make_part()
    check_supported(part, plan)
    extras: tuple[dict[str, Any], ...] = ({"keep": 1}, {"hooks": _HOOKS})
    for extra in extras:
        if not lacks(part, replace(plan, **extra)):
            plan = replace(plan, **extra)
    return plan


def _hook_precedes_save(session: Session, plan: Plan) -> bool:
    """The protocol leaves their order open. A hook that came second would hide the save in the update."""
    net = WideNet.of_size(MIB)
    with session.new_folder() as folder:
        trial = replace(plan, directory=str(folder), net=net, save_every=2, background=False, resume=False)
        with training(session, trial) as run:
            run.step()  # PaddleSpeech fires no hook in the first
            before = disk.listing(folder)
            has_fired = run.job.advance().done is None
            wait_until(lambda: tree.is_idle(run.job.pid), 1)
            return has_fired and disk.bytes_written(before, disk.listing(folder)) < LEAST_SHARE * net.size
