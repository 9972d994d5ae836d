"""Follows one run of the command until it ends or must be stopped, and then kills what is left of it."""

import os
import resource
import select
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

from trainconform.audit.record.events import EventChannel
from trainconform.audit.record.ranks import RankHolder
from trainconform.audit.record.sigterm import Timekeeper
from trainconform.audit.record.store_requests import RequestFollower
from trainconform.audit.runs import CommandRun, Event
from trainconform.faults.recorders import Recorder
from trainconform.faults.recorders.strace_recorder import StraceRecorder
from trainconform.harness import processes, shared_memory
from trainconform.harness.waiting import TICK, Deadline

_OUTPUT_BYTES = 1 << 20
# A process that outlives the command may be finishing a save, or may be a server that never exits.
_GRACE_SECONDS = 2.0
_SAMPLE_SECONDS = 0.5


class OutputPipe:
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


class RunMonitor:
    def __init__(
        self, run: CommandRun, events: EventChannel, control: int, spared: list[psutil.Process]
    ) -> None:
        """The run is aborted with `EOFError` if `control` becomes readable. `spared` are not the run's."""
        self.keeper = Timekeeper(run)
        self.holder: RankHolder | None = None
        self.requests: RequestFollower | None = None
        self.limit: int | None = None
        """How many operations count, if `--saves` has stopped the run."""
        self._run, self._events, self._control, self._spared = run, events, control, spared
        self._child: subprocess.Popen[bytes] | None = None
        self._tracer: int | None = None
        self._cpu_before = _cpu_seconds()
        self._limit_seen, self._limit_due = 0, 0.0
        self._older_memory, self._mapped = shared_memory.present(), set[Path]()

    def follow(self, child: subprocess.Popen[bytes], recorder: Recorder, output: OutputPipe) -> bool:
        """Record until the end. Return whether every process exited in time."""
        self._child, self._tracer = child, child.pid if isinstance(recorder, StraceRecorder) else None
        self.keeper.job = self.job
        if self.holder:
            self.holder.tracer = child.pid
        self.keeper.end(all_exited := self._follow(child, recorder, output))
        return all_exited

    def job(self) -> set[psutil.Process]:
        """The command's own processes."""
        ours = {self._tracer, *self._run.proxies}
        return {each for each in self._running() if each.pid not in ours}

    def _follow(self, child: subprocess.Popen[bytes], recorder: Recorder, output: OutputPipe) -> bool:
        run, keeper, deadline = self._run, self.keeper, Deadline(self._run.spec.timeout)
        sources = [self._control, recorder.fileno(), output.reader, self._events.fileno()]
        sources += [self.requests.fileno()] if self.requests else []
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
            self._receive_events()
            if recorder.fileno() in ready:
                with keeper.recording():
                    recorder.handle_events()
            if self.requests and self.requests.fileno() in ready:
                self.requests.handle_event()
            status = child.returncode if child_exited and not ready else recorder.status
            if run.status is None and status is not None:
                run.status, deadline = status, Deadline(_GRACE_SECONDS)
            if keeper.poll() or (
                self.holder and self.holder.poll(bool(self.requests and self.requests.is_busy))
            ):
                return False
            if child_exited and not ready and not self._running():
                return True
            if (seconds := time.time() - run.began) > run.seconds + _SAMPLE_SECONDS:
                run.seconds, run.memory = seconds, max(run.memory, _memory_of(self._running()))
                self._see_mapped(self._running())
            if self._has_reached_limit():
                return False
            # Poll before the next select, so that it sees everything the process wrote before it exited.
            child_exited = child_exited or (not ready and child.poll() is not None)
        return False

    def _has_reached_limit(self) -> bool:
        """It asks only now and then, because the answer takes a pass over the whole history."""
        run, began = self._run, time.monotonic()
        if run.spec.limit and began >= self._limit_due and self._limit_seen < len(run.history.operations):
            self._limit_seen, self.limit = len(run.history.operations), run.spec.limit(run)
            self._limit_due = began + TICK + 5 * (time.monotonic() - began)
        return self.limit is not None

    def close(self) -> None:
        """The tracer is killed last, or a process could make a write that nothing checks."""
        child, killed = self._child, set[psutil.Process]()
        while doomed := {each for each in self._running() - killed if not child or each.pid != child.pid}:
            killed |= doomed
            self._see_mapped(doomed)
            for process in doomed:
                with suppress(psutil.Error):
                    if not processes.is_resource_tracker(process):
                        process.kill()
        if child:
            child.kill()
        processes.end_descendants(self._spared)
        if self._run.status != 0:
            # Our fault kept the job from freeing it.
            shared_memory.remove(self._mapped - self._older_memory)
        if self.requests:
            self.requests.finish()
        if self.holder:
            self.holder.finish()
        self._receive_events()
        self._run.seconds = time.time() - self._run.began
        self._run.cpu_seconds = _cpu_seconds() - self._cpu_before

    def _see_mapped(self, running: set[psutil.Process]) -> None:
        if shared_memory.present() - self._older_memory - self._mapped:
            self._mapped.update(*(shared_memory.mapped_by(each.pid) for each in running))

    def _running(self) -> set[psutil.Process]:
        """The run's processes, and its tracer."""
        return processes.living_descendants().difference(self._spared)

    def _receive_events(self) -> None:
        operations, seconds = len(self._run.history.operations), time.time() - self._run.began
        self._run.events += [Event(*each, operations, seconds) for each in self._events.receive()]


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _memory_of(running: set[psutil.Process]) -> int:
    total = 0
    for process in running:
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total
