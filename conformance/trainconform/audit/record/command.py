"""Runs the command once, then kills all descendants. Use it in a process that has no other children."""

import errno
import os
import select
import signal
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path

from trainconform.audit.plan import OUT, AuditPlan
from trainconform.audit.record.events import EventChannel
from trainconform.audit.runs import FOLDER, CommandRun, Event, Placement, RunSpec
from trainconform.errors import UsageError
from trainconform.faults import disk, state
from trainconform.faults.content import ContentStore
from trainconform.faults.history import Kind, Operation
from trainconform.faults.recorders import Recorder, new_recorder
from trainconform.faults.recorders.history_writer import HistoryWriter
from trainconform.faults.state import DirEntry, FolderState
from trainconform.faults.write_faults import FullDisk, ReadOnlyOnce
from trainconform.harness import processes
from trainconform.harness.waiting import TICK, Deadline

SCRATCH_PREFIX = "trainconform-audit-"
SYSTEM_TEMPORARY = (Path("/tmp"), Path("/var/tmp"))

_OUTPUT_BYTES = 1 << 20
# A process that outlives the command may be finishing a save, or may be a server that never exits.
_GRACE_SECONDS = 2.0


class CommandRunner:
    def __init__(self, plan: AuditPlan, folder: Path, worker: int, control: int) -> None:
        """A run is aborted with `EOFError` if the file descriptor `control` becomes readable."""
        self._plan, self._folder, self._worker, self._control = plan, folder, worker, control
        folder.mkdir()
        self._store = ContentStore(folder / "store")
        self._events = EventChannel(folder)
        other = disk.another_filesystem(folder, *SYSTEM_TEMPORARY)
        self._other_filesystem = (
            Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=other)).resolve() if other else folder
        )

    def close(self) -> None:
        self._events.close()
        state.remove(self._other_filesystem)

    def run(self, spec: RunSpec) -> CommandRun:
        root = (self._other_filesystem if spec.placement == Placement.OUTPUT else self._folder) / "run"
        temporary = (
            self._other_filesystem if spec.placement == Placement.TEMPORARY else self._folder
        ) / "tmp"
        start = spec.start or {FOLDER: DirEntry("folder", node=1, mtime_ns=time.time_ns())}
        state.restore(start, root)
        state.restore({}, temporary)
        writer = HistoryWriter(root, start, self._store, spec.fault, temporary)
        writer.watcher = spec.watcher
        cross_filesystem = root.stat().st_dev != temporary.stat().st_dev
        run = CommandRun(spec, writer.history, self._worker, time.time(), cross_filesystem)
        with (
            closing(new_recorder(writer, self._folder, spec.watch_mmap)) as recorder,
            closing(_Output()) as output,
        ):
            try:
                child = self._start(spec, recorder, output, root, temporary)
                all_exited = self._watch(child, recorder, output, run)
            finally:
                processes.end_descendants()
                if spec.watcher:
                    spec.watcher.finish()
            self._receive_events(run)
            run.seconds, run.output = time.time() - run.began, output.text()
            recorder.finish(all_exited)
            run.pids = recorder.pids
        is_unseen = isinstance(spec.fault, FullDisk) and run.history.partial and not spec.fault.hit
        if spec.fault and is_unseen and run.status and os.strerror(errno.EFBIG) in run.output:
            # Without strace, this is the only sign of a failed native write whose file was then removed.
            spec.fault.hit = Operation(Kind.WRITE, "the checkpoint")
        run.results = self._results(writer.state, root)
        return run

    def _start(
        self, spec: RunSpec, recorder: Recorder, output: "_Output", root: Path, temporary: Path
    ) -> subprocess.Popen[bytes]:
        words = [*self._plan.command, *(self._plan.resume_args if spec.resume else ())]
        arguments = [word.replace(OUT, str(root / FOLDER)) for word in words]
        environment = os.environ | {"TMPDIR": str(temporary), "PYTHONUNBUFFERED": "1"}
        if spec.fault:
            # A .pyc file that the fault truncated would break every later run.
            environment["PYTHONDONTWRITEBYTECODE"] = "1"
        self._events.add_to(environment)
        arguments = recorder.wrap(arguments, environment)

        def prepare_child() -> None:
            recorder.prepare_child()
            if isinstance(spec.fault, ReadOnlyOnce):
                disk.deny_overriding_permissions()
            elif isinstance(spec.fault, FullDisk):
                disk.prepare_size_limit(on_hit=None)
                signal.signal(signal.SIGXFSZ, signal.SIG_IGN)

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
        """Record until the end. Return whether every process exited in time."""
        deadline = Deadline(run.spec.timeout)
        sources = [self._control, recorder.fileno(), output.reader, self._events.fileno()]
        child_exited = False
        while not deadline.expired():
            is_ending = child_exited or run.status is not None
            ready = select.select(sources, [], [], 0.001 if is_ending else TICK)[0]
            if self._control in ready:
                raise EOFError
            if output.reader in ready:
                output.read()
            # First, so that an event comes before the file operation that followed it.
            self._receive_events(run)
            if recorder.fileno() in ready:
                recorder.handle_events()
            status = child.returncode if child_exited and not ready else recorder.status
            if run.status is None and status is not None:
                run.status, deadline = status, Deadline(_GRACE_SECONDS)
            if child_exited and not ready and not processes.living_descendants():
                return True
            # Poll before the next select, so that it sees everything the process wrote before it exited.
            child_exited = child_exited or (not ready and child.poll() is not None)
        return False

    def _receive_events(self, run: CommandRun) -> None:
        operations, seconds = len(run.history.operations), time.time() - run.began
        run.events += [Event(*each, operations, seconds) for each in self._events.receive()]

    def _results(self, end: FolderState, root: Path) -> FolderState:
        results: FolderState = {}
        for path in sorted(path for glob in self._plan.globs for path in (root / FOLDER).glob(glob)):
            # A result may be a link to the last checkpoint.
            if source := state.resolve(end, name := str(path.relative_to(root)), root)[0]:
                files = state.files_under(end, source)
                results |= {name + inner.removeprefix(source): files[inner] for inner in sorted(files)}
        return results


class _Output:
    """A pipe, because RLIMIT_FSIZE would hit a file. It keeps the start and the end of long output."""

    def __init__(self) -> None:
        self.reader, self.writer = os.pipe()
        self._data = bytearray()

    def read(self) -> None:
        self._data += os.read(self.reader, 1 << 16)
        if len(self._data) > 3 * _OUTPUT_BYTES:
            del self._data[_OUTPUT_BYTES:-_OUTPUT_BYTES]

    def text(self) -> str:
        return self._data.decode(errors="replace")

    def close(self) -> None:
        os.close(self.reader)
        os.close(self.writer)
