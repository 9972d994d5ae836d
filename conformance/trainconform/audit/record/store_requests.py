"""Takes a run's requests from the store's proxy, and writes them into its history while the job waits."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import psutil

from trainconform.audit.record.ranks import RankHolder
from trainconform.audit.runs import CommandRun
from trainconform.faults.history import Operation
from trainconform.faults.recorders.history_writer import HistoryWriter
from trainconform.faults.strace import SystemCall
from trainconform.stores import FailedRequest, Failure, Request, Store


@dataclass
class RequestFollower:
    """Create it once the store is recording. Its operations reach the run's watcher and its fault."""

    store: Store
    run: CommandRun
    writer: HistoryWriter
    job: Callable[[], set[psutil.Process]]
    holder: RankHolder | None
    is_busy: bool = False
    """The store is working on a request, so a rank that waits for it is not idle."""

    def __post_init__(self) -> None:
        self._connection = self.store.follow()
        self._pids: dict[int, int] = {}

    def fileno(self) -> int:
        return self._connection.fileno()

    def handle_event(self) -> None:
        request, event = self._connection.recv()
        pid, answer = self._pid_of(request.port), None
        if isinstance(event, Operation):
            self._add(event, pid)
        elif isinstance(event, str):
            self.writer.add_read(event)
            if self.writer.watcher:
                self.writer.watcher.see_read(event, pid)
        elif event is not None:
            answer = self._failure_of(request, pid)
        self.is_busy = event is not None and answer != Failure.HOLD
        self._connection.send(answer)

    def finish(self) -> None:
        """Call it when the job has ended."""
        self._connection.close()
        recording, history = self.store.stop(), self.writer.history
        self.writer.watcher = None
        for operation in recording.history.operations[len(history.operations) :]:
            self._add(operation, 0)
        history.reads, history.blind_spots = recording.history.reads, recording.history.blind_spots
        self.run.requests = recording.requests

    def _add(self, operation: Operation, pid: int) -> None:
        operation.call = SystemCall("request", pid, 0, "")
        self.writer.add(operation, pid)

    def _failure_of(self, request: Request, pid: int) -> Failure | None:
        spec = self.run.spec
        if request.changes:
            operation = request.as_operation()
            operation.rank = self.writer.rank_of(pid)
            if isinstance(spec.fault, FailedRequest):
                return spec.fault.failure_of(operation)
            if self.holder and self.holder.holds_request(operation, self.store.release):
                return Failure.HOLD
        return spec.outage(request) if spec.outage else None

    def _pid_of(self, port: int) -> int:
        """The process that has that end of a connection, or 0 if it has gone."""
        if not (pid := self._pids.get(port)) or not os.access(f"/proc/{pid}", os.F_OK):
            job = self.job()
            for process in job:
                with suppress(psutil.Error):
                    if len(job) == 1 or any(
                        each.laddr[1] == port for each in process.net_connections("tcp4")
                    ):
                        self._pids[port] = process.pid
        return self._pids.get(port, 0)
