"""Runs the command once, then kills all descendants. Use it in a process that has no other children."""

import errno
import os
import resource
import select
import signal
import subprocess
import tempfile
import time
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import psutil

from trainconform.audit.agent import imports
from trainconform.audit.plan import LATEST, AuditPlan
from trainconform.audit.record.events import EventChannel
from trainconform.audit.record.sigterm import Timekeeper
from trainconform.audit.record.warm import WarmProcess, WarmStartFailed
from trainconform.audit.record.workspace import Workspace, new_workspace
from trainconform.audit.runs import SCRATCH_PREFIX, STORE, CommandRun, Event, Placement, RunSpec
from trainconform.backend import NotRun
from trainconform.errors import UsageError
from trainconform.faults import disk, state
from trainconform.faults.content import ContentStore
from trainconform.faults.history import Kind, Operation
from trainconform.faults.recorders import Recorder, new_recorder
from trainconform.faults.recorders.history_writer import HistoryWriter
from trainconform.faults.recorders.strace_recorder import StraceRecorder
from trainconform.faults.write_faults import FullDisk, ReadOnlyOnce
from trainconform.harness import processes
from trainconform.harness.waiting import TICK, Deadline

SYSTEM_TEMPORARY = (Path("/tmp"), Path("/var/tmp"))

_OUTPUT_BYTES = 1 << 20
# A process that outlives the command may be finishing a save, or may be a server that never exits.
_GRACE_SECONDS = 2.0


class CommandRunner:
    def __init__(self, plan: AuditPlan, folder: Path, worker: int, control: int) -> None:
        """A run is aborted with `EOFError` if the file descriptor `control` becomes readable."""
        self._plan, self._folder, self._worker, self._control = plan, folder, worker, control
        folder.mkdir()
        self._store = ContentStore(folder.parent / STORE)
        self._events = EventChannel(folder)
        other = disk.another_filesystem(folder, *SYSTEM_TEMPORARY)
        self._other_filesystem = (
            Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=other)).resolve() if other else folder
        )
        self._workspaces: dict[Path, Workspace] = {}
        self._warm: WarmProcess | None = None

    def close(self) -> None:
        self._close_warm()
        self._events.close()
        state.remove(self._other_filesystem)

    def run(self, spec: RunSpec) -> CommandRun:
        base = self._other_filesystem if spec.placement == Placement.OUTPUT else self._folder
        temporary = (
            self._other_filesystem if spec.placement == Placement.TEMPORARY else self._folder
        ) / "tmp"
        if base not in self._workspaces:
            self._workspaces[base] = new_workspace(self._plan, base / "run")
        workspace = self._workspaces[base]
        start = workspace.prepare(spec, self._store)
        state.restore({}, temporary)
        arguments = workspace.spelled(self._plan.command)
        environment = os.environ | workspace.variables | {"TMPDIR": str(temporary), "PYTHONUNBUFFERED": "1"}
        self._events.add_to(environment)
        if spec.warm and not self._warm:
            self._warm_up(spec, arguments, environment, workspace.cwd)
            return self.run(spec)  # the imports may have left files

        writer = HistoryWriter(workspace.root, start, self._store, spec.fault, temporary, workspace.inputs)
        cross_filesystem = workspace.root.stat().st_dev != temporary.stat().st_dev
        run = CommandRun(spec, writer.history, self._worker, time.time(), cross_filesystem, base, arguments)
        keeper = Timekeeper(run)
        writer.watcher = keeper if spec.sigterm else spec.watcher
        with (
            closing(new_recorder(writer, self._folder, spec.watch_mmap)) as recorder,
            closing(_Output(self._warm.output if spec.warm and self._warm else b"")) as output,
            workspace.guard(recorder, temporary),
        ):
            child, cpu_before = None, _cpu_seconds()
            try:
                child = self._start(run, workspace, environment, recorder, output)
                tracer = child.pid if isinstance(recorder, StraceRecorder) else None
                keeper.job = lambda: {each for each in self._running() if each.pid != tracer}
                all_exited = self._watch(child, recorder, output, run, keeper)
                keeper.end(all_exited)
            finally:
                self._end_processes(child)
                if spec.watcher:
                    spec.watcher.finish()
            self._receive_events(run)
            run.cpu_seconds = _cpu_seconds() - cpu_before
            run.seconds, run.output = time.time() - run.began, output.text()
            recorder.finish(all_exited)
            run.pids = recorder.pids
        is_unseen = isinstance(spec.fault, FullDisk) and run.history.partial and not spec.fault.hit
        if spec.fault and is_unseen and run.status and os.strerror(errno.EFBIG) in run.output:
            # Without strace, this is the only sign of a failed native write whose file was then removed.
            spec.fault.hit = Operation(Kind.WRITE, "the checkpoint")
        run.inputs = workspace.inputs_used()
        if spec.limit and (count := spec.limit(run)) is not None:
            run.cut_after(count)
        run.results = spec.results(run.history) if spec.results else {}
        # The store has all of it, and this worker may stay idle.
        workspace.prepare(replace(spec, start={}), self._store)
        state.restore({}, temporary)
        return run

    def _warm_up(self, spec: RunSpec, arguments: list[str], environment: dict[str, str], cwd: Path) -> None:
        def on_tick() -> None:
            list(self._events.receive())
            if select.select([self._control], [], [], 0)[0]:
                raise EOFError

        assert spec.warm is not None
        self._warm = WarmProcess(arguments, environment, cwd)
        try:
            self._warm.load(spec.warm, self._folder / "imports.json", spec.timeout, on_tick)
        except WarmStartFailed:
            self._close_warm()
            raise

    def _close_warm(self) -> None:
        if self._warm:
            self._warm.close()
            self._warm = None
            processes.end_descendants()

    def _start(
        self,
        run: CommandRun,
        workspace: Workspace,
        environment: dict[str, str],
        recorder: Recorder,
        output: "_Output",
    ) -> subprocess.Popen[bytes]:
        """Start it. The process that is returned ends when the command does."""
        spec = run.spec
        added = workspace.spelled(self._plan.resume_args if spec.resume else ())
        added = [word.replace(LATEST, str(workspace.root / spec.latest)) for word in added]
        # A .pyc file that the fault truncated would break every later run.
        variables = {"PYTHONDONTWRITEBYTECODE": "1"} if spec.fault else {}
        if spec.warm and self._warm:
            assert isinstance(recorder, StraceRecorder)
            try:
                tracer = recorder.adopt(self._warm.fork(added, variables, workspace.cwd, output.writer))
            except NotRun:
                raise WarmStartFailed from None
            self._warm.release()
            return tracer

        environment = environment | variables | ({imports.REPORT: "1"} if spec.report_imports else {})
        arguments = recorder.wrap([*run.arguments, *added], environment)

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
                cwd=workspace.cwd,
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
        self,
        child: subprocess.Popen[bytes],
        recorder: Recorder,
        output: "_Output",
        run: CommandRun,
        keeper: Timekeeper,
    ) -> bool:
        """Record until the end. Return whether every process exited in time."""
        deadline, limit = Deadline(run.spec.timeout), _LimitCheck(run)
        sources = [self._control, recorder.fileno(), output.reader, self._events.fileno()]
        child_exited = False
        while not deadline.expired() or run.termination:
            is_ending = child_exited or run.status is not None
            began = time.monotonic()
            ready = select.select(sources, [], [], 0.001 if is_ending else keeper.tick)[0]
            if not recorder.is_in_a_call:
                run.pauses[len(run.history.operations)] += time.monotonic() - began
            if self._control in ready:
                raise EOFError
            if output.reader in ready:
                keeper.see_output(output.read())
            # First, so that an event comes before the file operation that followed it.
            self._receive_events(run)
            if recorder.fileno() in ready:
                with keeper.recording():
                    recorder.handle_events()
            status = child.returncode if child_exited and not ready else recorder.status
            if run.status is None and status is not None:
                run.status, deadline = status, Deadline(_GRACE_SECONDS)
            if keeper.poll():
                return False
            if child_exited and not ready and not self._running():
                return True
            if (seconds := time.time() - run.began) > run.seconds + 0.5:
                run.seconds, run.memory = seconds, max(run.memory, _memory_of(self._running()))
            if limit.is_reached():
                return False
            # Poll before the next select, so that it sees everything the process wrote before it exited.
            child_exited = child_exited or (not ready and child.poll() is not None)
        return False

    def _running(self) -> set[psutil.Process]:
        """The run's processes, and its tracer."""
        return processes.living_descendants() - {self._warm and self._warm.process}

    def _end_processes(self, child: subprocess.Popen[bytes] | None) -> None:
        """The tracer goes last, or a process could make a write that nothing checks."""
        killed: set[psutil.Process] = set()
        while doomed := {each for each in self._running() - killed if not child or each.pid != child.pid}:
            killed |= doomed
            for process in doomed:
                with suppress(psutil.Error):
                    if not processes.is_resource_tracker(process):
                        process.kill()
        if child:
            child.kill()
        processes.end_descendants([self._warm.process] if self._warm else [])

    def _receive_events(self, run: CommandRun) -> None:
        operations, seconds = len(run.history.operations), time.time() - run.began
        run.events += [Event(*each, operations, seconds) for each in self._events.receive()]


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _memory_of(running: set[psutil.Process]) -> int:
    total = 0
    for process in running:
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total


class _LimitCheck:
    """Asks now and then whether the run has made its saves. That reads the whole history."""

    def __init__(self, run: CommandRun) -> None:
        self._run, self._seen, self._due = run, 0, 0.0

    def is_reached(self) -> bool:
        run, began = self._run, time.monotonic()
        if not run.spec.limit or began < self._due or self._seen == len(run.history.operations):
            return False
        self._seen, is_reached = len(run.history.operations), run.spec.limit(run) is not None
        self._due = began + TICK + 5 * (time.monotonic() - began)
        return is_reached


class _Output:
    """A pipe, because RLIMIT_FSIZE would hit a file. It keeps the start and the end of long output."""

    def __init__(self, start: bytes) -> None:
        self.reader, self.writer = os.pipe()
        self._data = bytearray(start)

    def read(self) -> bytes:
        self._data += (data := os.read(self.reader, 1 << 16))
        if len(self._data) > 3 * _OUTPUT_BYTES:
            del self._data[_OUTPUT_BYTES:-_OUTPUT_BYTES]
        return data

    def text(self) -> str:
        return self._data.decode(errors="replace")

    def close(self) -> None:
        os.close(self.reader)
        os.close(self.writer)
