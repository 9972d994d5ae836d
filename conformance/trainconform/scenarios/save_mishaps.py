"""Mishaps that reach into one save: the one that ends the step at which they begin. Linux only."""

import os
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainconform.backend import Plan
from trainconform.faults import disk, recording, strace
from trainconform.harness import shared_memory
from trainconform.scenarios.mishaps import Mishap, Trainer, report

TRACE_FILE = Path("trace")
"""The latest trace, in the clause's folder. It outlasts a run that hangs or dies."""


def _use_as_temporary_folder(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    os.environ["TMPDIR"] = tempfile.tempdir = str(folder)


class _InFolder(Mishap):
    def prepare(self, plan: Plan) -> None:
        self._folder = Path(plan.directory)
        self._active = ExitStack()


@dataclass
class RecordSave(_InFolder):
    """Reports the folder's images, from before the save to after it."""

    with_strace: bool
    far_temporary_folder: bool = False

    def fork(self, plan: Plan, make_trainer: Callable[[], Trainer]) -> None:
        record = recording.by_system_calls if self.with_strace else recording.by_audit_hooks
        self._recording = record(Path(plan.directory))

    def prepare(self, plan: Plan) -> None:
        super().prepare(plan)
        if self.far_temporary_folder:
            # The server removes what is named after one of its children.
            _use_as_temporary_folder(shared_memory.FOLDER / f"trainconform-{os.getpid()}")

    def begin(self) -> None:
        self._images = self._active.enter_context(self._recording())

    def next_step(self, done: int) -> None:
        if done == self.at + 1:
            self._active.close()
            report(self._images)


@dataclass
class TraceSave(_InFolder):
    """Reports the system calls from here to the run's end. `inject` is strace's rule for failing one."""

    inject: str = ""
    main_thread_only: bool = False
    only_path: Path | None = None
    may_raise = True

    def begin(self) -> None:
        self._trace = TRACE_FILE.absolute()
        output = self._active.enter_context(self._trace.open("wb"))
        self._active.enter_context(
            strace.attached(output, self.inject, self.main_thread_only, self.only_path)
        )

    def finish(self) -> None:
        self._active.close()
        if hasattr(self, "_trace"):
            report(strace.parse(self._trace.read_text(), Path.cwd(), os.getpid()))


@dataclass
class KillAtByte(Mishap):
    """The first write that takes a file past this size kills the run."""

    size: int
    temporary_folder: Path | None = None
    fatal = (signal.SIGXFSZ,)

    def prepare(self, plan: Plan) -> None:
        if self.temporary_folder:
            _use_as_temporary_folder(self.temporary_folder)
        disk.prepare_size_limit(None)

    def begin(self) -> None:
        report()
        disk.limit_file_size(self.size)


@dataclass
class FullDisk(_InFolder):
    """No file can grow past `size`: at once, or from Python's nth opening of a file in the folder."""

    size: int = 0
    from_open: int = 0
    may_raise = True

    def prepare(self, plan: Plan) -> None:
        super().prepare(plan)
        disk.prepare_size_limit(on_hit=report)

    def begin(self) -> None:
        self._opens = 0
        if self.from_open:
            sys.addaudithook(self._count_opens)
        else:
            disk.limit_file_size(self.size)

    def _count_opens(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and recording.opens_to_write(arguments) and str(self._folder) in str(arguments[0]):
            self._opens += 1
            if self._opens == self.from_open:
                disk.limit_file_size(self.size)


class LateFullDisk(FullDisk):
    """The save may open fewer files than `from_open`; then nothing happens."""

    certain = False


class ReadOnlyFolder(_InFolder):
    may_raise = True

    def prepare(self, plan: Plan) -> None:
        super().prepare(plan)
        disk.obey_permissions()

    def begin(self) -> None:
        self._folder.mkdir(exist_ok=True)
        disk.set_writable(self._folder, False)
        try:
            tempfile.TemporaryFile(dir=self._folder).close()
        except PermissionError:
            report()

    def finish(self) -> None:
        disk.set_writable(self._folder, True)
