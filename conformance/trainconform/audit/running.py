"""Runs the command once, in a process that has no other children, and ends all that it started."""

import errno
import os
import select
import signal
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path

from trainconform.audit.request import OUT, Request
from trainconform.audit.runs import FOLDER, CommandRun, Placement, RunSpec
from trainconform.errors import UsageError
from trainconform.faults import disk, state
from trainconform.faults.content import Store
from trainconform.faults.history import Kind, Operation
from trainconform.faults.recorders import Recorder, new_recorder
from trainconform.faults.recorders.journal import Journal
from trainconform.faults.state import Entry, FolderState
from trainconform.faults.write_faults import FullDisk, ReadOnlyFolders, WriteFault
from trainconform.harness import processes
from trainconform.harness.waiting import TICK, Deadline

SCRATCH_PREFIX = "trainconform-audit-"
SYSTEM_TEMPORARY = (Path("/tmp"), Path("/var/tmp"))

_OUTPUT_BYTES = 1 << 20
# What a command leaves running may be finishing a save, or may be a server that never ends.
_GRACE_SECONDS = 2.0


class CommandRunner:
    def __init__(self, request: Request, folder: Path, worker: int, control: int) -> None:
        """A run is given up with EOFError if `control` becomes readable."""
        self._request, self._folder, self._worker, self._control = request, folder, worker, control
        folder.mkdir()
        self._store = Store(folder / "store")
        other = disk.another_filesystem(folder, *SYSTEM_TEMPORARY)
        self._far = Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=other)).resolve() if other else folder

    def close(self) -> None:
        state.remove(self._far)

    def run(self, spec: RunSpec) -> CommandRun:
        root = (self._far if spec.placement == Placement.OUTPUT else self._folder) / "run"
        temporary = (self._far if spec.placement == Placement.TEMPORARY else self._folder) / "tmp"
        start = spec.start or {FOLDER: Entry("folder", node=1, mtime_ns=time.time_ns())}
        state.restore(start, root)
        state.restore({}, temporary)
        journal = Journal(root, start, self._store, spec.fault, temporary)
        run = CommandRun(spec, journal.history, self._worker, began=time.time())
        run.is_apart = root.stat().st_dev != temporary.stat().st_dev
        with (
            closing(new_recorder(journal, self._folder, spec.maps)) as recorder,
            closing(_Output()) as output,
        ):
            try:
                child = self._start(spec, recorder, output, root, temporary)
                is_idle = self._watch(child, recorder, output, run)
            finally:
                processes.end_descendants()
            run.seconds, run.output = time.time() - run.began, output.text()
            recorder.finish(is_idle)
            run.watched, run.pids = bool(recorder.pids), recorder.pids
        is_unseen = isinstance(spec.fault, FullDisk) and run.history.partial and not spec.fault.hit
        if spec.fault and is_unseen and run.status and os.strerror(errno.EFBIG) in run.output:
            # Without strace, native code that removes its draft leaves only this sign.
            spec.fault.hit = Operation(Kind.WRITE, "the checkpoint")
        run.results = self._results(journal.state, root)
        return run

    def _start(
        self, spec: RunSpec, recorder: Recorder, output: "_Output", root: Path, temporary: Path
    ) -> subprocess.Popen[bytes]:
        words = [*self._request.command, *(self._request.resume_args if spec.resume else ())]
        arguments = [word.replace(OUT, str(root / FOLDER)) for word in words]
        environment = os.environ | {"TMPDIR": str(temporary), "PYTHONUNBUFFERED": "1"}
        if spec.fault:
            # A bytecode file that the fault cut would trip every later run.
            environment["PYTHONDONTWRITEBYTECODE"] = "1"
        arguments = recorder.wrap(arguments, environment)

        def prepare_child() -> None:
            recorder.prepare_child()
            _prepare_for(spec.fault)

        try:
            return subprocess.Popen(
                arguments,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output.writer,
                stderr=output.writer,
                start_new_session=True,
                preexec_fn=prepare_child,
            )
        except OSError as error:
            raise UsageError(f"the command cannot start: {arguments[0]!r}: {error.strerror}") from None

    def _watch(
        self, child: subprocess.Popen[bytes], recorder: Recorder, output: "_Output", run: CommandRun
    ) -> bool:
        """Whether all that the command started has ended by itself."""
        deadline = Deadline(run.spec.seconds)
        sources = [self._control, recorder.fileno(), output.reader]
        has_ended = False
        while not deadline.expired():
            is_ending = has_ended or run.status is not None
            ready = select.select(sources, [], [], 0.001 if is_ending else TICK)[0]
            if self._control in ready:
                raise EOFError
            if output.reader in ready:
                output.attend()
            if recorder.fileno() in ready:
                recorder.attend()
            status = child.returncode if has_ended and not ready else recorder.status
            if run.status is None and status is not None:
                run.status, deadline = status, Deadline(_GRACE_SECONDS)
            if has_ended and not ready and not processes.living_descendants():
                return True
            # Asked before the next look: all that a process wrote before its end is then readable.
            has_ended = has_ended or (not ready and child.poll() is not None)
        return False

    def _results(self, end: FolderState, root: Path) -> FolderState:
        results: FolderState = {}
        for path in sorted(path for glob in self._request.globs for path in (root / FOLDER).glob(glob)):
            # A result may be a link to the last checkpoint.
            if source := state.resolve(end, name := str(path.relative_to(root)), root)[0]:
                files = state.files_under(end, source)
                results |= {name + inner.removeprefix(source): files[inner] for inner in sorted(files)}
        return results


def _prepare_for(fault: WriteFault | None) -> None:
    if isinstance(fault, ReadOnlyFolders):
        disk.deny_overriding_permissions()
    elif isinstance(fault, FullDisk):
        disk.prepare_size_limit(on_hit=None)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)


class _Output:
    """A pipe, since a limit on file size would hit a file. Of long output it keeps both ends."""

    def __init__(self) -> None:
        self.reader, self.writer = os.pipe()
        self._data = bytearray()

    def attend(self) -> None:
        self._data += os.read(self.reader, 1 << 16)
        if len(self._data) > 3 * _OUTPUT_BYTES:
            del self._data[_OUTPUT_BYTES:-_OUTPUT_BYTES]

    def text(self) -> str:
        return self._data.decode(errors="replace")

    def close(self) -> None:
        os.close(self.reader)
        os.close(self.writer)
