"""Where a run's files are: in `{out}`, or else in a private copy of the current folder."""

import os
import re
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from trainconform.audit.plan import OUT, AuditPlan
from trainconform.audit.record.folder_copy import FolderCopy
from trainconform.audit.record.guard import WriteGuard
from trainconform.audit.runs import FOLDER, InputsUsed, RunSpec
from trainconform.faults import state
from trainconform.faults.content import ContentStore
from trainconform.faults.recorders import Recorder
from trainconform.faults.recorders.strace_recorder import StraceRecorder
from trainconform.faults.state import DirEntry, FolderState
from trainconform.stores import Store


class OutFolder:
    """The command runs in the user's own folder, and is trusted to save in `{out}`."""

    def __init__(self, root: Path) -> None:
        self.root, self.cwd = root, Path.cwd()
        self.variables: dict[str, str] = {}
        self.inputs: Collection[str] = ()
        self.store_variables: Collection[str] = ()

    def prepare(self, spec: RunSpec, store: ContentStore) -> FolderState:
        """Put the run's start in place, and return it."""
        start = spec.start or {FOLDER: DirEntry("folder", node=1, mtime_ns=time.time_ns())}
        state.restore(start, self.root)
        return start

    def spelled(self, words: Sequence[str]) -> list[str]:
        return [word.replace(OUT, str(self.root / FOLDER)) for word in words]

    @contextmanager
    def guard(self, recorder: Recorder, temporary: Path) -> Iterator[None]:
        """Writes elsewhere are the command's own business."""
        yield

    def inputs_used(self) -> InputsUsed:
        return InputsUsed()


class PrivateFolder:
    """The command runs in a copy, and is stopped before it changes anything outside."""

    store_variables: Collection[str] = ()

    def __init__(self, plan: AuditPlan, base: Path) -> None:
        self._original = Path.cwd()
        self._copy = FolderCopy(self._original, base, plan.command)
        self.root = self.cwd = self._copy.root
        # Bytecode, and the index that `git status` refreshes, would pass for the job's output.
        self.variables = {"PYTHONDONTWRITEBYTECODE": "1", "GIT_OPTIONAL_LOCKS": "0", "PWD": str(self.root)}
        self._guard = WriteGuard(self._copy, [*map(Path, plan.allow_write)], bool(plan.store))

    @property
    def inputs(self) -> Collection[str]:
        return self._copy.inputs

    def prepare(self, spec: RunSpec, store: ContentStore) -> FolderState:
        return self._copy.reset(spec.view, spec.start, store)

    def spelled(self, words: Sequence[str]) -> list[str]:
        """An absolute path into the current folder leads into the copy."""
        # The shell's name for it may go through a symlink.
        names = {str(self._original), os.environ.get("PWD", "")}
        spellings = "|".join(
            re.escape(each) for each in names if each and os.path.realpath(each) == str(self._original)
        )
        inside = re.compile(rf"(?<![^\s=,:'\"])(?:{spellings})(?![^\s/,:'\"])")
        return [inside.sub(lambda _: str(self.root), word) for word in words]

    @contextmanager
    def guard(self, recorder: Recorder, temporary: Path) -> Iterator[None]:
        assert isinstance(recorder, StraceRecorder)
        self._guard.temporary, recorder.before_call = str(temporary), self._guard.check
        try:
            yield
        finally:
            self._guard.clean_up()

    def inputs_used(self) -> InputsUsed:
        return self._copy.used()


class BucketAndFolder(PrivateFolder):
    """`{out}` is in a bucket. Each run gets a fresh copy, as a pre-empted job gets a new machine."""

    def __init__(self, plan: AuditPlan, base: Path, store: Store) -> None:
        super().__init__(plan, base)
        self.store, self.mirror = store, OutFolder(base.with_name("bucket"))
        self.store_variables = set(store.environment({}))
        store.mirror(self.mirror.root)
        self.url = store.url_of(self.mirror.root)

    def prepare(self, spec: RunSpec, store: ContentStore) -> FolderState:
        """It returns the start of the local folder."""
        self.start = self.mirror.prepare(spec, store)
        return super().prepare(replace(spec, start={}), store)

    def spelled(self, words: Sequence[str]) -> list[str]:
        return [word.replace(OUT, f"{self.url}/{FOLDER}") for word in super().spelled(words)]


Workspace = OutFolder | PrivateFolder


def new_workspace(plan: AuditPlan, folder: Path, store: Store | None) -> Workspace:
    if store:
        return BucketAndFolder(plan, folder, store)
    return OutFolder(folder) if plan.has_out else PrivateFolder(plan, folder)
