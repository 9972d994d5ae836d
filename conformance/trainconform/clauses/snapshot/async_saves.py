"""Asynchronous saves. The background writers are paused, so that training always overtakes the save.

Threads are paused through a profile hook, which affects only those that start afterwards.
"""

import mmap
import os
import sys
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path
from types import FrameType

from trainconform.backend import NotRun, Plan
from trainconform.clause import Level, clause
from trainconform.clauses.snapshot import folders
from trainconform.faults import state
from trainconform.harness import link
from trainconform.harness.expect import brief, expect
from trainconform.harness.verdict import as_control, note, partial, scenario
from trainconform.harness.waiting import TICK, Deadline, wait_until
from trainconform.scenarios.both_modes import Mode, in_both_modes
from trainconform.scenarios.training.driver import Training
from trainconform.scenarios.training.probe import RunOptions
from trainconform.scenarios.training.runs import Run, expect_resumed
from trainconform.scenarios.training.step_faults import StepFault, report
from trainconform.scenarios.training.trajectory import expect_same_trajectory

_STALL_SECONDS = 3.0
# Offsets of the flags in the memory that is shared with forks.
_ENDED, _PROGRESS, _FORK_BLOCKED = range(3)


class _WriterGate:
    """Blocks other threads, and newly forked processes, between `begin` and `end`.

    If training stalls meanwhile, it must be waiting for one of them, so the longest blocked is released.
    """

    def __init__(self) -> None:
        self._training_thread: int | None = None
        self._ended = threading.Event()
        self._blocked: list[int] = []
        self._stall = Deadline(_STALL_SECONDS)
        self._shared = mmap.mmap(-1, 3)
        threading.setprofile(self._block_thread)
        os.register_at_fork(after_in_child=self._block_fork)

    def begin(self) -> None:
        self._training_thread = threading.get_ident()

    def progress(self) -> None:
        self._shared[_PROGRESS] = (self._shared[_PROGRESS] + 1) % 256
        self._stall = Deadline(_STALL_SECONDS)

    def has_blocked_one(self) -> bool:
        """Whether a thread or a fork is blocked. On a loaded machine it may take a moment to get there."""
        return wait_until(lambda: self._blocked or self._shared[_FORK_BLOCKED], _STALL_SECONDS)

    def end(self) -> None:
        self._ended.set()
        self._shared[_ENDED] = 1

    def _block_fork(self) -> None:
        if self._training_thread is None or self._shared[_ENDED]:
            return
        self._training_thread = None  # nothing that the fork starts is blocked again
        self._shared[_FORK_BLOCKED] = 1
        seen = self._shared[_PROGRESS]
        self._stall = Deadline(_STALL_SECONDS)
        while not (self._shared[_ENDED] or self._stall.expired()):
            time.sleep(TICK)
            if seen != self._shared[_PROGRESS]:
                seen, self._stall = self._shared[_PROGRESS], Deadline(_STALL_SECONDS)
        self._shared[_FORK_BLOCKED] = 0

    def _block_thread(self, frame: FrameType, event: str, argument: object) -> None:
        this = threading.get_ident()
        if self._training_thread in (None, this):
            return
        sys.setprofile(None)
        self._blocked.append(this)
        while not self._ended.wait(TICK):
            # This delay is ours, and must not count as the framework's hang.
            link.send(link.MessageKind.HEARTBEAT)
            if self._blocked[0] == this and self._stall.expired():
                self.progress()
                break
        self._blocked.remove(this)


@dataclass
class _PauseWriters(StepFault):
    """Blocks background writers until a step. Reports the folder's state then; None if there were none."""

    until: int

    def prepare(self, plan: Plan) -> None:
        self._gate, self._folder = _WriterGate(), Path(plan.directory)

    def begin(self) -> None:
        self._gate.begin()

    def next_step(self, done: int) -> None:
        self._gate.progress()
        if done == self.until:
            report(state.take(self._folder) if self._gate.has_blocked_one() else None)
            self._gate.end()


@clause(
    "snapshot.async-isolated",
    Level.CORE,
    source="https://github.com/Lightning-AI/pytorch-lightning/issues/20953",
    cost="A checkpoint silently holds weights from a later step, or from several.",
    cure="Copy the tensors before the save call returns, so that the writer does not read live ones.",
)
@in_both_modes
def async_isolated(trainer: Training, mode: Mode) -> None:
    """An asynchronous save captures the state at the time of the call, while training continues.

    The framework's Python threads and forked processes are paused from the save until two more updates are
    done. The checkpoint must have its step's weights, and must resume like a synchronous one (later
    checkpoints are removed first). The result is `not-run` if nothing was paused, or if the checkpoint was
    complete before the writer was released.
    """
    plan = Plan(steps=8, save_every=5, keep=5, background=True, graph=mode.graph)
    with scenario("a background save at step 5, whose writer is held until step 7"):
        run = trainer.run(plan, RunOptions(_PauseWriters(4, until=7)))
        snapshots = [snapshot for snapshot in trainer.snapshots(run) if snapshot.step == 5]
        expect(snapshots, "snapshots left", "step 5 among them", brief(trainer.steps_left(run)))
        trainer.expect_holds_its_step(run, snapshots[0])
        (at_release,), name = run.fault_reports, snapshots[0].path.relative_to(run.folder)
        overlapped = at_release is not None and (
            state.files_under(at_release, name) != state.files_under(state.take(run.folder), name)
        )
        _expect_same_restart_as_synchronous(trainer, run)
    if not overlapped:
        raise NotRun(
            "the save could not be made to overlap training: it has no Python thread or fork to pause"
        )


def _expect_same_restart_as_synchronous(trainer: Training, run: Run) -> None:
    """The weights are only part of the state. The rest shows in the steps after a restart."""
    if reason := trainer.lacks(replace(run.plan, resume=True)):
        note(f"only the weights were compared: {reason}")
        return
    trainer.require_resume(run.plan.graph)
    synchronous = trainer.run(replace(run.plan, directory="", background=False))
    if not run.repeats(synchronous):
        note("only the weights were compared: two uninterrupted runs disagree")
        return
    # A framework that also saves at the end would resume from that save.
    for snapshot in [*trainer.snapshots(run), *trainer.snapshots(synchronous)]:
        if snapshot.step > 5:
            folders.remove(snapshot.path)
    further = 10  # as far as the next save: a background writer that was never used may fail to close
    try:
        with as_control("a restart does not resume from step 5", see="crash.missing-part"):
            expected = trainer.restart(synchronous, steps=further)
            expect_resumed(expected, synchronous, 5)
    except NotRun as reason:
        partial(f"only the weights were compared: {reason}")
        return
    expect_same_trajectory(trainer.restart(run, steps=further), expected)
