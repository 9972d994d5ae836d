"""Multipart uploads that a kill leaves open. No listing of objects shows them, and their parts are billed."""

import os
import signal
import threading
import time
from dataclasses import dataclass, replace

from trainconform.backend import NotRun, Plan
from trainconform.clause import Level, clause
from trainconform.harness.expect import brief, expect
from trainconform.harness.verdict import as_control, scenario
from trainconform.harness.waiting import TICK
from trainconform.scenarios.training.on_store import LARGE_MIB, FailRequests, StoreTraining, net_of
from trainconform.scenarios.training.probe import RunOptions
from trainconform.stores import Failure, Inject


@dataclass
class _KillAtHold(FailRequests):
    fatal_signals = (signal.SIGKILL,)

    def begin(self) -> None:
        super().begin()
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while not self.store.held():
            time.sleep(TICK)
        os.kill(os.getpid(), signal.SIGKILL)


@clause(
    "store.no-orphan-uploads",
    Level.STRICT,
    source="Amazon S3, Aborting a multipart upload",
    cost="Each preemption leaves parts that are billed for ever, and that no listing of objects shows.",
    cure="At each start, list the multipart uploads under your prefix, and abort them.",
)
def no_orphan_uploads(trainer: StoreTraining) -> None:
    """Repeated kills do not pile up unfinished uploads.

    Three consecutive starts each finish one save, and get SIGKILL after the first part of the next.
    The number of open uploads must not grow from the second kill to the third. The bucket has no lifecycle
    rule. The result is `not-run` if a checkpoint of 48 MiB is not uploaded in parts.
    """
    size = trainer.multipart_size()
    if size is None:
        raise NotRun(f"a snapshot of {LARGE_MIB[-1]} MiB is not uploaded in parts")
    plan = Plan(directory=trainer.new_directory(), save_every=2, keep=1, net=net_of(size))
    after_a_part = Inject(Failure.HOLD_REPLY, apis=("UploadPart",))
    counts: list[int] = []
    for step in (4, 6, 8):
        kill = RunOptions(_KillAtHold(step - 1, trainer.store, after_a_part))
        with as_control("a restart after a kill fails", see="crash.kill-during-save"):
            run, _ = trainer.recorded(replace(plan, steps=step + 1, resume=bool(counts)), kill)
        if not run.end.killed:
            raise NotRun(f"the save at step {step} uploaded no part: {run.end.raised or 'the run ended'}")
        counts.append(len(trainer.store.uploads()))
    with scenario(f"keep 1, snapshots of {size} MiB; three starts, each killed after a part of an upload"):
        expect(counts[-1] <= counts[1], "open uploads, after each kill", "no growth", brief(counts))
