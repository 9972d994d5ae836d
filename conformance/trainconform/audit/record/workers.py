"""The audit's scratch folder, and the worker processes that run the command in it."""

import errno
import multiprocessing
import os
import shutil
import signal
import tempfile
import traceback
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path

import psutil

from trainconform.audit.plan import AuditPlan
from trainconform.audit.record.command import SYSTEM_TEMPORARY, CommandRunner
from trainconform.audit.record.space import ScratchSpace
from trainconform.audit.record.warm import WarmStartFailed
from trainconform.audit.runs import SCRATCH_PREFIX, STORE, CommandRun, RunSpec
from trainconform.errors import UsageError
from trainconform.faults import disk, state
from trainconform.faults.blocks import StoreError
from trainconform.harness import network, processes

# Each worker costs an uninterrupted run, and a save has few kill points.
_MAX_WORKERS = 12
_SWITCHED = 75


class WorkerPool:
    """Create it before any thread, since it forks. If the audit is killed, the workers still clean up."""

    def __init__(self, plan: AuditPlan) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX)).resolve()
        self.space = ScratchSpace(self.scratch, disk.another_filesystem(self.scratch, *SYSTEM_TEMPORARY))
        self.remarks: list[str] = []
        self._is_automatic = plan.workers is None
        self._cores = len(os.sched_getaffinity(0))
        # A job that uploads often stages its file under a fixed name in /tmp.
        usual = 1 if plan.store else self._cores
        self.size = min(max(usual if plan.workers is None else plan.workers, 1), _MAX_WORKERS)
        self.run_count = 0
        self.has_private_network = self._wants_private_network = False
        self.on_start: Callable[[Sequence[str]], None] = lambda runs: None
        self.on_wait: Callable[[], None] = lambda: None
        self._connections: list[Connection] = []
        self._workers = []
        for number in range(self.size):
            ours, theirs = multiprocessing.Pipe()
            self._connections.append(ours)
            with theirs:
                self._workers.append(processes.Fork(partial(self._serve, plan, number, theirs)))

    def usable(self, first: CommandRun) -> int:
        """How many runs like that one fit in the machine at once. `-n` overrides it."""
        self.space.measure(first)
        if not self._is_automatic:
            return self.size
        if first.ranks:
            return 1  # each run orders the ranks' operations differently, so workers cannot share kill points
        by_cores = self._cores // max(1, round(first.cpu_seconds / first.seconds - 0.25))
        by_memory = psutil.virtual_memory().available // max(1, 2 * first.memory)
        count, by_space = max(1, min(self.size, by_cores, by_memory)), self.space.workers_that_fit()
        if by_space < count:
            self.remarks = [
                f"runs went {by_space} at a time to save scratch space; -n {count} would be quicker"
            ]
        return min(count, by_space)

    def use_private_network(self, wanted: bool) -> None:
        """Give each worker a network of its own, if the system allows it; or go back to the machine's."""
        if wanted != self._wants_private_network:
            self._wants_private_network = wanted
            for connection in self._connections:
                connection.send(None)
            answers = [connection.recv() for connection in self._connections]
            self.has_private_network = wanted and all(answers)

    def run(self, specs: dict[int, RunSpec]) -> list[CommandRun]:
        """Run the specs in parallel, each on the worker that its key names."""
        self.space.make_room(len(specs))
        self.run_count += len(specs)
        self.on_start([spec.what for spec in specs.values()])
        for worker, spec in specs.items():
            self._connections[worker].send(replace(spec, worker=worker, parallel=len(specs) > 1))
        answers = []
        for worker in specs:
            while not wait([self._connections[worker]], 1):
                self.on_wait()
            answers.append(self._connections[worker].recv())
        for answer in answers:
            if isinstance(answer, Exception):
                raise answer
            self.space.check(answer)
        return answers

    def close(self) -> None:
        for connection in self._connections:
            connection.close()
        for worker in self._workers:
            worker.wait()

    def _serve(self, plan: AuditPlan, number: int, connection: Connection) -> None:
        """Serve until the audit closes the connection or dies. The last worker removes the scratch folder."""
        for inherited in self._connections:
            inherited.close()
        os.setsid()
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        processes.adopt_orphans()
        folder = self.scratch / f"{number:02}"

        def serve(is_private: bool, has_switched: bool) -> int:
            """Until the audit asks for the other network, with None."""
            try:
                if is_private:
                    processes.adopt_orphans()
                    network.go_private(as_localhost=True)
                if has_switched:
                    connection.send(network.is_private())
                with closing(CommandRunner(plan, folder, number, connection.fileno())) as runner:
                    while spec := connection.recv():
                        connection.send(self._answer(runner, spec))
                return _SWITCHED
            except (EOFError, ConnectionError):
                pass
            except Exception:
                traceback.print_exc()
            return 0

        try:
            # A process cannot leave a private network, so a fork enters it.
            has_switched = False
            while (
                serve(False, has_switched) and processes.Fork(partial(serve, True, True)).wait() == _SWITCHED
            ):
                has_switched = True
        finally:
            state.remove(folder)
            if not any(self.scratch.glob("[0-9][0-9]")):
                shutil.rmtree(self.scratch / STORE, ignore_errors=True)
            with suppress(OSError):
                self.scratch.rmdir()

    def _answer(self, runner: CommandRunner, spec: RunSpec) -> CommandRun | Exception:
        try:
            return runner.run(spec)
        except (OSError, StoreError) as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                return self.space.full("the audit stored a run's files")
            return UsageError(f"cannot use the scratch folder {self.scratch}: {error}; set TMPDIR")
        except (UsageError, WarmStartFailed) as error:
            return error
