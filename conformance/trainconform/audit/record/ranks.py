"""Finds the rank behind a file operation, holds a rank back in a save, and kills one rank alone."""

import os
import signal
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from trainconform.audit import agent
from trainconform.audit.agent import gate
from trainconform.audit.agent.ranks import rank_in
from trainconform.audit.record.threads import signal_thread, status_of
from trainconform.audit.runs import CommandRun, Hold
from trainconform.faults.history import Kind, Operation
from trainconform.faults.recorders import Recorder
from trainconform.faults.recorders.history_writer import HistoryWriter
from trainconform.faults.recorders.strace_recorder import StraceRecorder
from trainconform.faults.strace import SystemCall
from trainconform.harness.idle import IdleClock
from trainconform.harness.waiting import TICK

_IDLE_SECONDS = 0.3
# A launcher may look at its ranks only now and then.
_IDLE_SECONDS_AFTER_A_KILL = 1.0
_MAX_HOLDS_OF_A_KIND = 3
_OPENS = (Kind.CREATE, Kind.APPEND, Kind.UPDATE)


class RankFinder:
    """For one run, since the system reuses ids."""

    def __init__(self) -> None:
        self._known: dict[int, int | None] = dict.fromkeys([0, 1, os.getpid()])

    def rank_of(self, thread: int) -> int | None:
        """By the variables with which its process began, or else by those of the nearest ancestor."""
        if thread not in self._known:
            try:
                variables = os.fsdecode(Path(f"/proc/{thread}/environ").read_bytes()).split("\0")
                rank = rank_in(dict(each.partition("=")[::2] for each in variables))
                self._known[thread] = self.rank_of(int(status_of(thread)["PPid"])) if rank is None else rank
            except OSError:
                return None
        return self._known[thread]


@dataclass
class _Wait:
    clocks: list[IdleClock]
    seconds: float
    then: Callable[[], None]


class RankHolder:
    """Carries out a run's `SlowRank`. The ranks really wait, so the history breaks none of their barriers.

    A thread waits before an operation that Python announces. Native code announces none, so the rank is also
    stopped just after it opens a file, before it writes to it.
    """

    def __init__(
        self, run: CommandRun, writer: HistoryWriter, gates: Path, job: Callable[[], set[psutil.Process]]
    ) -> None:
        assert run.spec.slow
        self.tracer = 0
        self._run, self._slow, self._writer, self._gates, self._job = run, run.spec.slow, writer, gates, job
        self._is_active = self._is_over = False
        self._kinds: list[str] = []
        self._waits: list[_Wait] = []
        self._polled = 0.0

    def attach(self, recorder: Recorder) -> dict[str, str]:
        """Return the variables that the command needs."""
        assert isinstance(recorder, StraceRecorder)
        guard = recorder.before_call

        def before_call(call: SystemCall) -> None:
            if guard:
                guard(call)
            if self._is_active and call.name.startswith("readlink"):
                self._see_announcement(call)

        recorder.before_call = before_call
        return {agent.GATES: str(self._gates)}

    def see(self, operation: Operation) -> None:
        slow, pattern = self._slow, self._slow.begin.pattern(operation.name)
        if pattern in slow.patterns or self._run.rank_was_killed:
            for wait in self._waits:
                for clock in wait.clocks:
                    clock.seconds = 0.0
        is_opening = operation.kind in _OPENS and operation.rank == slow.rank and not operation.error
        if self._is_active and is_opening and operation.call and pattern in slow.patterns:
            self._stop_after(operation, operation.call.thread, kills=pattern == slow.kill_at)
        begins, ends = slow.begin.is_due(operation), slow.end.is_due(operation)
        self._is_active = (self._is_active or begins) and not ends

    def holds_request(self, operation: Operation, release: Callable[[], None]) -> bool:
        """On an object store: whether that request is to wait, until this calls `release`."""
        pattern = self._slow.begin.pattern(operation.name)
        if not (self._is_active and operation.rank == self._slow.rank and pattern in self._slow.patterns):
            return False
        kills = pattern == self._slow.kill_at
        if not (self._may_hold(operation.kind) or kills):
            return False
        self._is_active = not kills

        def then() -> None:
            self._note(f"before `{operation}`")
            if kills:
                self._kill()
            release()

        self._wait_for(self._ranks(), _IDLE_SECONDS, then)
        return True

    def see_read(self, name: str, thread: int) -> None:
        pass

    def finish(self) -> None:
        for path in self._gates.parent.glob(f"{self._gates.name}*"):
            path.unlink()

    def poll(self, store_is_busy: bool) -> bool:
        """Return whether the run has shown all that it will."""
        if self._waits and time.monotonic() > self._polled + TICK / 2:
            self._polled = time.monotonic()
            for wait in list(self._waits):
                idle = min((clock.advance() for clock in wait.clocks), default=wait.seconds)
                if store_is_busy:
                    for clock in wait.clocks:
                        clock.seconds = min(clock.seconds, wait.seconds / 2)
                elif idle >= wait.seconds:
                    self._waits.remove(wait)
                    wait.then()
        return self._is_over

    def _wait_for(self, others: Iterable[psutil.Process], seconds: float, then: Callable[[], None]) -> None:
        """Every thread counts: a main thread may sleep while the one that saves waits for a core."""
        clocks = []
        for process in others:
            with suppress(psutil.Error):
                clocks += [IdleClock(thread.id, self.tracer) for thread in process.threads()]
        self._waits.append(_Wait(clocks, seconds, then))

    def _may_hold(self, kind: str) -> bool:
        """A save may have hundreds of files."""
        self._kinds.append(kind)
        return self._slow.victim is None and self._kinds.count(kind) <= _MAX_HOLDS_OF_A_KIND

    def _see_announcement(self, call: SystemCall) -> None:
        path, _, verb = "".join(call.paths()[:1]).partition(gate.MARK)
        folder, _, base = path.rpartition("/")
        name = self._writer.name_of(f"{os.path.realpath(folder)}/{base}") if verb else None
        if not name or self._slow.begin.pattern(name) not in self._slow.patterns:
            return
        if self._writer.rank_of(call.thread) == self._slow.rank and self._may_hold(verb):
            (closed := Path(f"{self._gates}{call.thread}")).touch()

            def release() -> None:
                self._note(f"before it can {verb} {name}")
                closed.unlink(missing_ok=True)

            self._wait_for(self._ranks(), _IDLE_SECONDS, release)

    def _stop_after(self, operation: Operation, thread: int, kills: bool) -> None:
        if not (self._may_hold("opened") or kills):
            return
        self._is_active = not kills
        with suppress(OSError):
            stopped = psutil.Process(int(status_of(thread)["Tgid"]))
            signal_thread(thread, signal.SIGSTOP)

            def release() -> None:
                self._note(f"after `{operation}`")
                if kills:
                    self._kill()
                _send([stopped], signal.SIGCONT)

            self._wait_for(self._ranks() - {stopped}, _IDLE_SECONDS, release)

    def _note(self, where: str) -> None:
        self._run.holds.append(Hold(where, len(self._run.history.operations)))

    def _ranks(self) -> set[psutil.Process]:
        return {each for each in self._job() if self._writer.rank_of(each.pid) is not None}

    def _kill(self) -> None:
        """The launcher is stopped until the survivors are idle, or it would race their error handling."""
        ranks = self._ranks()
        launcher = self._job() - ranks
        victims = {each for each in ranks if self._writer.rank_of(each.pid) == self._slow.victim}
        _send(launcher, signal.SIGSTOP)
        _send(victims, signal.SIGKILL)
        self._run.rank_was_killed = bool(victims)

        def end() -> None:
            self._is_over = True

        def resume_launcher() -> None:
            _send(launcher, signal.SIGCONT)
            self._wait_for(self._job(), _IDLE_SECONDS_AFTER_A_KILL, end)

        self._wait_for(ranks - victims, _IDLE_SECONDS, resume_launcher)


def _send(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)
