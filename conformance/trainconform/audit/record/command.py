"""Sets up a run of the command, and starts it. Use it in a process that has no other children."""

import errno
import os
import select
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import psutil

from trainconform.audit import agent
from trainconform.audit.agent import imports
from trainconform.audit.plan import LATEST, AuditPlan
from trainconform.audit.record.events import EventChannel
from trainconform.audit.record.monitor import OutputPipe, RunMonitor
from trainconform.audit.record.ranks import RankFinder, RankHolder
from trainconform.audit.record.store_requests import RequestFollower
from trainconform.audit.record.warm import WarmProcesses, WarmStartFailed
from trainconform.audit.record.workspace import BucketAndFolder, Workspace, new_workspace
from trainconform.audit.runs import SCRATCH_PREFIX, STORE, CommandRun, LocalFiles, Placement, RunSpec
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
from trainconform.stores import Store, running_store

SYSTEM_TEMPORARY = (Path("/tmp"), Path("/var/tmp"))


class CommandRunner:
    def __init__(self, plan: AuditPlan, folder: Path, worker: int, control: int) -> None:
        """A run is aborted with `EOFError` if the file descriptor `control` becomes readable."""
        self._plan, self._folder, self._worker, self._control = plan, folder, worker, control
        folder.mkdir(exist_ok=True)
        self._store = ContentStore(folder.parent / STORE)
        self._events = EventChannel(folder)
        other = disk.another_filesystem(folder, *SYSTEM_TEMPORARY)
        self._other_filesystem = (
            Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=other)).resolve() if other else folder
        )
        self._workspaces: dict[Path, Workspace] = {}
        self._warm = WarmProcesses()
        self._services = ExitStack()
        self._servers: list[psutil.Process] = []

    @cached_property
    def _object_store(self) -> Store | None:
        """Each worker has its own, since it may have a network of its own."""
        if not self._plan.store:
            return None
        store = self._services.enter_context(running_store(self._plan.store))
        store.enter()
        self._servers = store.processes()
        return store

    def close(self) -> None:
        self._close_warm()
        self._services.close()
        self._events.close()
        state.remove(self._other_filesystem)

    def run(self, spec: RunSpec) -> CommandRun:
        base = self._other_filesystem if spec.placement == Placement.OUTPUT else self._folder
        temporary = (
            self._other_filesystem if spec.placement == Placement.TEMPORARY else self._folder
        ) / "tmp"
        if base not in self._workspaces:
            self._workspaces[base] = new_workspace(self._plan, base / "run", self._object_store)
        workspace = self._workspaces[base]
        start = workspace.prepare(spec, self._store)
        state.restore({}, temporary)
        arguments = workspace.spelled(self._plan.command)
        environment = os.environ | workspace.variables | {"TMPDIR": str(temporary), "PYTHONUNBUFFERED": "1"}
        self._events.add_to(environment)
        request = Path(environment[agent.CHANNEL] + imports.RANKS_REPORT)
        request.touch() if spec.report_imports else request.unlink(missing_ok=True)
        if spec.warm and not self._warm.all:
            self._warm_up(spec, arguments, environment, workspace)
            return self.run(spec)  # the imports may have left files

        fault = None if self._plan.store else spec.fault
        writer = local = HistoryWriter(workspace.root, start, self._store, fault, temporary, workspace.inputs)
        if isinstance(workspace, BucketAndFolder):
            writer = HistoryWriter(workspace.mirror.root, workspace.start, self._store, spec.fault)
        cross_filesystem = workspace.root.stat().st_dev != temporary.stat().st_dev
        run = CommandRun(spec, writer.history, self._worker, time.time(), cross_filesystem, base, arguments)
        spared = [*self._servers, *(each.process for each in self._warm.all)]
        monitor = RunMonitor(run, self._events, self._control, spared)
        writer.rank_of = RankFinder().rank_of
        if spec.slow:
            monitor.holder = RankHolder(run, writer, self._folder / "gate-", monitor.job)
        writer.watcher = monitor.keeper if spec.sigterm else monitor.holder or spec.watcher
        if isinstance(workspace, BucketAndFolder):
            run.server = workspace.store.description
            blocks = self._folder.parent / STORE
            workspace.store.record(writer.root, None, spec.page_size, workspace.start, blocks)
            monitor.requests = RequestFollower(workspace.store, run, writer, monitor.job, monitor.holder)
        printed = b"".join(each.output for each in self._warm.all if spec.warm)
        with (
            closing(new_recorder(local, self._folder, spec.watch_mmap)) as recorder,
            closing(OutputPipe(printed)) as output,
            workspace.guard(recorder, temporary),
        ):
            try:
                variables = monitor.holder.attach(recorder) if monitor.holder and writer is local else {}
                child = self._start(run, workspace, environment, variables, recorder, output)
                all_exited = monitor.follow(child, recorder, output)
            finally:
                monitor.close()
                if spec.watcher:
                    spec.watcher.finish()
            recorder.finish(all_exited)
            run.output, run.pids = output.text(), recorder.pids
        if writer is not local:
            run.local, disk_history = LocalFiles.of(local.history), local.history
            run.history.main_thread, run.history.out_of_space = (
                disk_history.main_thread,
                disk_history.out_of_space,
            )
            run.history.written_elsewhere = sorted(state.files_under(run.local.left))
        is_unseen = isinstance(spec.fault, FullDisk) and run.history.partial and not spec.fault.hit
        if spec.fault and is_unseen and run.status and os.strerror(errno.EFBIG) in run.output:
            # Without strace, this is the only sign of a failed native write whose file was then removed.
            spec.fault.hit = Operation(Kind.WRITE, "the checkpoint")
        run.inputs = workspace.inputs_used()
        count = spec.limit(run) if spec.limit and monitor.limit is None else monitor.limit
        if count is not None:
            run.cut_after(count)
        run.results = spec.results(run.history) if spec.results else {}
        # The store has all of it, and this worker may stay idle.
        workspace.prepare(replace(spec, start={}), self._store)
        state.restore({}, temporary)
        return run

    def _warm_up(
        self, spec: RunSpec, arguments: list[str], environment: dict[str, str], space: Workspace
    ) -> None:
        def on_tick() -> None:
            list(self._events.receive())
            if select.select([self._control], [], [], 0)[0]:
                raise EOFError

        assert spec.warm is not None
        try:
            self._warm.start(spec.warm, arguments, environment, space, self._folder)
            for each in self._warm.all:
                each.wait_until_loaded(spec.timeout, on_tick)
        except (WarmStartFailed, OSError):
            self._close_warm()
            raise WarmStartFailed from None

    def _close_warm(self) -> None:
        if self._warm.all:
            self._warm.close()
            processes.end_descendants(self._servers)

    def _fork_ranks(self, variables: dict[str, str], cwd: Path, output: OutputPipe) -> list[int]:
        """Each waits for the launcher to start its rank."""
        pids = []
        for rank, server in self._warm.ranks.items():
            with self._events.listen(f"rank-{rank}") as listener:
                pids.append(server.fork([], variables, cwd, output.writer, listener.fileno()))
            server.release()
        return pids

    def _start(
        self,
        run: CommandRun,
        workspace: Workspace,
        environment: dict[str, str],
        variables: dict[str, str],
        recorder: Recorder,
        output: OutputPipe,
    ) -> subprocess.Popen[bytes]:
        """Start it. The process that is returned ends when the command does."""
        spec = run.spec
        added = workspace.spelled(self._plan.resume_args if spec.resume else ())
        top = workspace.url if isinstance(workspace, BucketAndFolder) else workspace.root
        added = [word.replace(LATEST, f"{top}/{spec.latest}".removesuffix("/")) for word in added]
        # A .pyc file that the fault truncated would break every later run.
        variables = variables | ({"PYTHONDONTWRITEBYTECODE": "1"} if spec.fault else {})
        if spec.warm and self._warm.ranks:
            assert isinstance(recorder, StraceRecorder)
            recorder.others = self._fork_ranks(variables, workspace.cwd, output)
            variables[agent.WARM_RANKS] = self._events.address_of("rank-")
        if spec.warm and (server := self._warm.command):
            assert isinstance(recorder, StraceRecorder)
            try:
                tracer = recorder.adopt(server.fork(added, variables, workspace.cwd, output.writer))
            except NotRun:
                raise WarmStartFailed from None
            server.release()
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
