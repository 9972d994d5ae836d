"""Step faults that apply the fault engine to the save at the end of their step."""

import os
import signal
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from trainconform.backend import Plan
from trainconform.faults import disk, state
from trainconform.faults.history import History
from trainconform.faults.recorders.attached import Recording
from trainconform.faults.write_faults import AT_ONCE, FullDisk, ReadOnlyOnce, ReadOnlyUntilRetry, WriteFault
from trainconform.harness import shared_memory
from trainconform.scenarios.training.step_faults import RunJob, StepFault, report
from trainconform.scenarios.training.writers import WriterGate
from trainconform.stores import Store

MISSED = Path("missed")
"""A marker file for a fault that hit something else. A file survives a run that hangs or dies."""


def _use_as_temporary_folder(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    os.environ["TMPDIR"] = tempfile.tempdir = str(folder)


@dataclass(frozen=True)
class _ProxyRecording:
    """A `Recording` whose operations are the requests that change a store."""

    store: Store
    root: Path

    def begin(self) -> None:
        self.store.record(self.root)

    def mark(self) -> int:
        return self.store.mark()

    def end(self) -> tuple[History, None]:
        return self.store.stop().history, None


@dataclass(frozen=True)
class SaveRecording:
    history: History
    mark: int
    """The last operation before the save."""
    fault: WriteFault | None
    was_full: bool
    """A write went past the limit on file size."""
    step_marks: dict[int, int]
    """By the updates done, the last operation before each later step."""


@dataclass
class RecordSave(StepFault):
    """Reports a `SaveRecording` of the file operations from the start of the step to the end of the run."""

    fault: WriteFault | None = None
    whole_run: bool = False
    one_step: bool = False
    other_filesystem: bool = False
    store: Store | None = None

    def fork(self, plan: Plan, make_trainer: Callable[[], RunJob]) -> None:
        root = Path(plan.directory)
        self._recording = (
            _ProxyRecording(self.store, root)
            if self.store
            else Recording(root, self.fault, MISSED.absolute())
        )

    def prepare(self, plan: Plan) -> None:
        self._mark: int | None = None
        self._was_full = False
        self._step_marks: dict[int, int] = {}
        if self.other_filesystem:
            # The server removes shared memory that is named after one of its children.
            _use_as_temporary_folder(shared_memory.FOLDER / f"trainconform-{os.getpid()}")
        if isinstance(self.fault, ReadOnlyOnce):
            disk.obey_permissions()
        elif isinstance(self.fault, FullDisk):
            disk.prepare_size_limit(on_hit=lambda: setattr(self, "_was_full", True))
        if self.whole_run:
            self._recording.begin()

    def begin(self) -> None:
        if isinstance(self.fault, FullDisk):
            disk.drop_output()
        if not self.whole_run:
            self._recording.begin()
        self._mark = self._recording.mark()

    def next_step(self, done: int) -> None:
        if self.one_step:
            self.finish()
        else:
            self._step_marks[done] = self._recording.mark()

    def finish(self) -> None:
        if self._mark is not None:
            mark, self._mark = self._mark, None
            history, fault = self._recording.end()
            report(SaveRecording(history, mark, fault, self._was_full, self._step_marks))


class RecordFailedSave(RecordSave):
    may_raise = True


@dataclass
class RecordHeldSave(RecordSave):
    """Holds the save's writer until training waits for it, and lets later writers pass.

    Before the recording, it reports at each later step whether the writer is held.
    """

    at_rename: bool = False

    def prepare(self, plan: Plan) -> None:
        self._gate = WriterGate(self.at_rename)
        super().prepare(plan)

    def begin(self) -> None:
        super().begin()
        self._gate.begin()

    def next_step(self, done: int) -> None:
        self._gate.progress()
        if done == self.at + 1:
            self._gate.has_blocked_one()
            self._gate.admit_others()
        report(self._gate.is_blocking)
        super().next_step(done)

    def finish(self) -> None:
        self._gate.end()
        super().finish()


@dataclass
class KillAtByte(StepFault):
    """The first write that takes a file past this size kills the run."""

    size: int
    temporary_folder: Path | None = None
    fatal_signals = (signal.SIGXFSZ,)

    def prepare(self, plan: Plan) -> None:
        if self.temporary_folder:
            _use_as_temporary_folder(self.temporary_folder)
        disk.prepare_size_limit(None)

    def begin(self) -> None:
        report()
        disk.drop_output()
        FullDisk(AT_ONCE, self.size).start(os.getpid(), Path(), {})


@dataclass
class FillDisk(StepFault):
    """From here on, no file can grow past `size`."""

    size: int
    may_raise = True

    def prepare(self, plan: Plan) -> None:
        disk.prepare_size_limit(on_hit=report)

    def begin(self) -> None:
        disk.drop_output()
        FullDisk(AT_ONCE, self.size).start(os.getpid(), Path(), {})


class LockFolder(StepFault):
    """From here on, the folder is read-only."""

    may_raise = True

    def prepare(self, plan: Plan) -> None:
        self._folder, self._fault = Path(plan.directory), ReadOnlyUntilRetry(AT_ONCE, None)
        disk.obey_permissions()

    def begin(self) -> None:
        self._folder.mkdir(exist_ok=True)
        self._fault.start(os.getpid(), self._folder, state.take(self._folder))
        try:
            tempfile.TemporaryFile(dir=self._folder).close()
        except PermissionError:
            report()

    def finish(self) -> None:
        if self._fault.active:
            self._fault.end()
