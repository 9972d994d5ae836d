"""The save that a sweep of faults goes through, and what recording it takes."""

import sys
from dataclasses import dataclass, replace

from trainconform.backend import Missing, NotRun, Plan
from trainconform.faults import strace
from trainconform.faults.history import History
from trainconform.scenarios.training.on_store import net_of

EVERY = 2


@dataclass(frozen=True)
class SaveCase:
    """The save at `step`, in a job that saves every 2 steps and ends one step later."""

    step: int
    keep: int
    background: bool = False
    mebibytes: int | None = None
    """The size of a snapshot, if it is to be large."""

    @property
    def plan(self) -> Plan:
        plan = Plan(steps=self.step + 1, save_every=EVERY, keep=self.keep, background=self.background)
        return replace(plan, net=net_of(self.mebibytes)) if self.mebibytes else plan

    @property
    def previous(self) -> int:
        return self.step - EVERY

    def __str__(self) -> str:
        kind = "background save" if self.background else "save"
        size = f", snapshots of {self.mebibytes} MiB" if self.mebibytes else ""
        return f"a save every {EVERY}, keep {self.keep}{size}; in the {kind} at step {self.step}"


def require_linux() -> None:
    if sys.platform != "linux":
        raise NotRun("faults are injected only on Linux")


def require_strace() -> None:
    """For clauses about syncs or ranks, which nothing else can see."""
    require_linux()
    if reason := strace.why_unavailable():
        raise Missing(reason)


def require_all_writes_seen(history: History) -> None:
    if history.blind_spots:
        raise NotRun(f"not every write can be seen: {history.blind_spots[0]}")
