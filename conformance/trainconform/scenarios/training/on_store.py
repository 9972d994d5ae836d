"""Training runs on an object store. The clause's folder mirrors the bucket, and only the job sees a URL."""

import json
import os
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from trainconform.backend import Net, NotRun, Plan
from trainconform.faults import state
from trainconform.harness.client import ForkServerClient
from trainconform.harness.supervisor import Ending
from trainconform.harness.verdict import note
from trainconform.scenarios.training import probe
from trainconform.scenarios.training.driver import Training
from trainconform.scenarios.training.probe import RunOptions
from trainconform.scenarios.training.runs import Run
from trainconform.scenarios.training.step_faults import StepFault, report
from trainconform.stores import Fault, Request, Store, StoreRecording

_MIB = 1 << 20
CLIENT_SETTINGS = {
    # An error that outlasts the retries then comes in a second, and not in a minute.
    "AWS_MAX_ATTEMPTS": "2",
    # S3's smallest part. By default, s3fs makes no multipart upload below 100 MiB.
    "FSSPEC_S3": json.dumps({"default_block_size": 5 * _MIB}),
}
LARGE_MIB = (12, 24, 48)
"""The sizes of snapshot that are tried, until one is saved as a multipart upload."""
BACKOFF_FACTOR = 6
"""With a request fault, a run may be silent for this many hang timeouts more."""


def net_of(mebibytes: int) -> Net:
    """A hidden unit has 8 parameters, each of which is 12 bytes with Adam's moments."""
    return Net(sizes=(4, mebibytes * _MIB // 96, 3))


@dataclass(frozen=True)
class _NewMachine:
    """Gives a job its URL, and a local disk on which no earlier start has left anything."""

    url: str
    disks: Path

    def __call__(self, plan: Plan) -> Plan:
        # Compiled kernels are no state of the job's.
        os.environ.setdefault("CUPY_CACHE_DIR", str(Path.home() / ".cupy/kernel_cache"))
        disk = tempfile.mkdtemp(prefix="", dir=self.disks)
        os.chdir(disk)
        os.environ["HOME"] = os.environ["TMPDIR"] = tempfile.tempdir = disk
        for kind in ("CACHE", "DATA", "STATE"):
            os.environ.pop(f"XDG_{kind}_HOME", None)
        return replace(plan, directory=self.url)


@dataclass
class FailRequests(StepFault):
    """From its step on, the store's proxy asks `fault` about each request."""

    store: Store
    fault: Fault
    may_raise = True

    def begin(self) -> None:
        self.store.inject(self.fault)
        report()


@dataclass
class _RecordAfresh(StepFault):
    store: Store

    def prepare(self, plan: Plan) -> None:
        self._folder = Path(plan.directory)

    def begin(self) -> None:
        self.store.record(self._folder)
        report()


class StoreTraining(Training):
    """What a clause gets in place of `Training` with `--store`."""

    store: Store

    def __init__(self, client: ForkServerClient, folder: Path, store: Store) -> None:
        super().__init__(client, folder)
        self.store = store
        store.mirror(folder)

    def recorded(
        self,
        plan: Plan,
        options: RunOptions,
        fault: Fault | None = None,
        page_size: int | None = None,
    ) -> tuple[Run, StoreRecording]:
        """Like `run`, with the run's requests. `fault` acts from the start."""
        self.control(plan)
        plan = replace(plan, directory=plan.directory or self.new_directory())
        options = replace(options, extra_seconds=BACKOFF_FACTOR * self.client.hang_timeout)
        self.store.record(Path(plan.directory), fault, page_size)
        try:
            run = self.run(plan, options, "the restart" if plan.resume else "the run")
        finally:
            recording = self.store.stop()
            if unexplained := recording.history.blind_spots:
                raise NotRun(f"not every write can be seen: {unexplained[0]}")
        return run, recording

    def writes_from(self, plan: Plan, at: int) -> tuple[Run, list[Request]]:
        """A run with no fault, and its requests that change the store once `at` updates are done."""
        run, recording = self.recorded(plan, RunOptions(_RecordAfresh(at, self.store)))
        return run, [each for each in recording.requests if each.changes]

    def multipart_size(self) -> int | None:
        """In MiB, the first of `LARGE_MIB` at which a save is an upload in parts."""

        def has_parts(size: int) -> bool:
            run, writes = self.writes_from(Plan(steps=2, save_every=2, keep=1, net=net_of(size)), 0)
            state.remove(run.folder)
            return any(each.api == "UploadPart" for each in writes)

        return self.shared("multipart", lambda: next(filter(has_parts, LARGE_MIB), None))

    def _train(self, plan: Plan, options: RunOptions, operation: str, extra_seconds: float) -> Ending:
        if not Path(plan.directory).is_absolute():
            note("a URL is never relative, so a relative folder is one more prefix")
        folder, disks = self.folder / plan.directory, self.client.new_folder()
        self.store.sync()
        machine = _NewMachine(self.store.url_of(folder), disks)
        try:
            return self.watch(probe.train, plan, options, operation, extra_seconds, machine)
        finally:
            state.remove(disks)
