"""Times what a run does, sends it SIGTERM at a chosen moment, and measures how long it takes to end."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from trainconform.audit.runs import CommandRun, Mark, Source, Termination
from trainconform.faults.history import Operation
from trainconform.harness import processes
from trainconform.harness.waiting import TICK, run_queue_waits

# A little longer than the grace period, so that a near miss can be reported with its size.
_OVERTIME_SECONDS = 5.0
_SAMPLE_SECONDS = 0.2
_SHOWN_BYTES = 80
_SIGTERM_BIT = 1 << 14


class Timekeeper:
    """As the recorder's watcher, it can send the signal while a file operation is paused."""

    def __init__(self, run: CommandRun) -> None:
        self.job: Callable[[], set[psutil.Process]] = set
        """Lists the command's processes, without the tracer."""
        self._run, self._moment = run, run.spec.sigterm
        self._counts = dict.fromkeys(Source, 0)
        self._events, self._line = 0, b""
        self._due: float | None = None
        self._paused = self._sampled = self._main_exited = 0.0
        self._is_alone = False
        self._waits_before: dict[int, float] = {}
        self._waits: dict[int, float] = {}

    def see(self, operation: Operation) -> None:
        moment = self._moment
        if moment and moment.operation and moment.operation.is_due(operation):
            self._start_countdown(operation.call.thread if operation.call else None)

    def see_read(self, name: str, thread: int) -> None:
        if self._moment and self._moment.read == name:
            self._start_countdown(thread)

    def finish(self) -> None:
        pass

    def see_output(self, data: bytes) -> None:
        *lines, rest = (self._line + data).split(b"\n")
        self._line = rest[-_SHOWN_BYTES:]
        if lines:
            text = lines[-1].strip().rpartition(b"\r")[2][:_SHOWN_BYTES].decode(errors="replace")
            self._mark(Source.OUTPUT, self._counts[Source.OUTPUT] + len(lines), text)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """The job stands still while the recorder copies what it wrote, and that is not its delay."""
        began = self._now()
        yield
        if sent := self._run.termination:
            self._paused += self._now() - max(began, sent.seconds)

    @property
    def tick(self) -> float:
        """How long the caller may wait before the next `poll`."""
        is_counting = self._due is not None and not self._run.termination
        return min(max((self._due or 0) - self._now(), 0), TICK) if is_counting else TICK

    def poll(self) -> bool:
        """Return whether the run has had SIGTERM, and is out of time."""
        run = self._run
        steps = sum(each.kind == "step" for each in run.events[self._events :])
        self._events = len(run.events)
        self._mark(Source.STEP, self._counts[Source.STEP] + steps)
        self._mark(Source.OPERATION, len(run.history.operations))
        if self._due is not None and self._now() >= self._due:
            self._send(None)
        if not (run.termination and self._moment):
            return False
        if run.status is not None and not self._main_exited:
            self._main_exited = self._now()
        if self._now() > self._sampled + _SAMPLE_SECONDS:
            self._sampled, self._waits = self._now(), self._waits | run_queue_waits()
        return self._delay_until(self._now()) > self._moment.grace + _OVERTIME_SECONDS

    def end(self, all_exited: bool) -> None:
        if not (sent := self._run.termination):
            return
        ended = self._now()
        if all_exited and self._is_alone and self._main_exited:
            # The tracer takes a moment to follow.
            ended = max(self._main_exited, *(each.seconds for each in self._run.marks[-1:]), sent.seconds)
        sent.delay, sent.has_ended = max(self._delay_until(ended), 0), all_exited

    def _now(self) -> float:
        return time.time() - self._run.began

    def _delay_until(self, seconds: float) -> float:
        assert self._run.termination
        waits = (wait - self._waits_before.get(pid, 0.0) for pid, wait in self._waits.items())
        return seconds - self._run.termination.seconds - self._paused - max(waits, default=0.0)

    def _mark(self, source: Source, count: int, text: str = "") -> None:
        if count > self._counts[source]:
            self._counts[source] = count
            self._run.marks.append(Mark(source, count, self._now(), len(self._run.history.operations), text))
            if self._moment and self._moment.source == source and count >= self._moment.count:
                self._start_countdown(None)

    def _start_countdown(self, thread: int | None) -> None:
        assert self._moment
        if self._due is None:
            self._due = self._now() + self._moment.seconds
            if not self._moment.seconds:
                self._send(thread)

    def _send(self, thread: int | None) -> None:
        """To every process, as Slurm does. `thread` is the one whose file operation is paused."""
        if self._run.termination or self._run.status is not None or not (job := self.job()):
            return
        handling = set()
        for process in job:
            with suppress(psutil.Error):
                if _outlives_sigterm(process.pid) and not processes.is_resource_tracker(process):
                    handling.add(process.pid)
        is_fatal = not (_outlives_sigterm(thread) if thread else handling)
        self._is_alone, self._waits_before = len(job) == 1, run_queue_waits()
        operations = len(self._run.history.operations)
        self._run.termination = Termination(self._now(), operations, bool(handling), is_fatal)
        for process in job:
            with suppress(psutil.Error):
                process.terminate()


def _outlives_sigterm(pid: int) -> bool:
    """Whether it catches, ignores or blocks the signal."""
    with suppress(OSError):
        lines = Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines()
        masks = (line.split()[1] for line in lines if line.startswith(("SigCgt:", "SigIgn:", "SigBlk:")))
        return any(int(mask, 16) & _SIGTERM_BIT for mask in masks)
    return False
