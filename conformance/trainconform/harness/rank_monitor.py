"""Watches the ranks of one launch, lets them meet, and finds the first thing that goes wrong."""

import contextlib
import os
import pickle
import select
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import psutil

from trainconform.backend.part import AdapterError
from trainconform.harness import child, link, waiting
from trainconform.harness.idle import IdleClock
from trainconform.harness.rank import Launch
from trainconform.harness.supervisor import SET_UP_FACTOR, Ending, allowed_silence
from trainconform.harness.waiting import TICK, Deadline

_SPARE_SECONDS = 3.0


@dataclass
class LaunchResult:
    """What became of a launch."""

    done: list[list[Ending]] = field(default_factory=list)
    """For each task that all ranks finished, its endings by rank."""
    failure: Ending | None = None
    """What stopped the task after those."""
    unfinished: list[Ending] = field(default_factory=list)
    """How far each rank got in that task."""
    status: int | None = None
    """The launcher's exit status. None if it did not end in time."""
    survivors: list[int] = field(default_factory=list)
    """The ranks that did not end in time."""
    finale_events: list[bytes] = field(default_factory=list)
    has_launcher: bool = False
    """If not, `status` is that of the first rank that failed."""


@dataclass
class _Rank:
    channel: socket.socket
    received: bytearray = field(default_factory=bytearray)
    ending: Ending = field(default_factory=Ending)
    process: psutil.Process | None = None
    index: int = -1
    is_waiting: bool = False
    hung_up: bool = False

    def is_alive(self) -> bool:
        if self.process is None:
            return not self.hung_up
        try:
            return self.process.is_running() and self.process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False


class RankMonitor:
    """`status()` is the job's exit status, or None while it runs. The server ends whatever is left.

    The `spared` rank need not end.
    """

    def __init__(
        self, launch: Launch, listener: socket.socket, status: Callable[[], int | None], spared: int | None
    ) -> None:
        self._launch, self._listener, self._status, self._spared = launch, listener, status, spared
        self._ranks: list[_Rank] = []
        self._result = LaunchResult()

    def watch(self, on_joined: Callable[[], None]) -> LaunchResult:
        result, launch = self._result, self._launch
        if (joined := self._await_task()) is None:
            return result
        self._number_ranks(joined)
        on_joined()
        for number in range(len(launch.tasks) + len(launch.spare_tasks)):
            if (endings := self._await_task(is_spare=number >= len(launch.tasks))) is None:
                if number < len(launch.tasks):
                    self._let_settle()
                result.unfinished = [rank.ending for rank in self._ranks]
                return result
            result.done.append(endings)
        self._await_exit()
        return result

    def _number_ranks(self, joined: list[Ending]) -> None:
        for rank, ending in zip(self._ranks, joined, strict=True):
            rank.index = _reply_of(ending).value
        self._ranks.sort(key=lambda rank: rank.index)
        found, expected = [rank.index for rank in self._ranks], list(range(self._launch.size))
        if found != expected:
            raise AdapterError(f"join() must give the ranks {expected}; found {found}")

    def _await_task(self, is_spare: bool = False) -> list[Ending] | None:
        """Every rank's ending; or None, with the failure in the result."""
        silence = self._allowed_silence(is_spare)
        while True:
            # Looked at first, so that last words are read before a death is judged.
            has_death = self._status() is not None or not all(rank.is_alive() for rank in self._ranks)
            if heard := self._listen(0 if has_death else TICK):
                silence = self._allowed_silence(is_spare)
            replied = [rank.ending for rank in self._ranks if rank.ending.reply is not None]
            if failed := [ending for ending in replied if _reply_of(ending).failure is not None]:
                self._result.failure = failed[0]
                return None
            if len(replied) == self._launch.size:
                for rank in self._ranks:
                    rank.ending = Ending()
                return replied
            if has_death and not heard:
                self._result.failure = self._death()
                return None
            if silence.expired():
                self._result.failure = self._furthest()
                self._result.failure.hung_after = silence.seconds
                self._dump_stacks()
                return None
            # While one rank is at work on a task, no other starts the next.
            if not replied:
                self._let_meet()

    def _let_settle(self) -> None:
        if not (self._launch.settle and self._result.failure):
            return
        # It may be the ending of a rank that goes on.
        self._result.failure = replace(self._result.failure)
        clocks = [(rank, IdleClock(rank.process.pid)) for rank in self._ranks if rank.process]
        deadline = Deadline(waiting.hang_timeout + self._launch.settle)
        while not deadline.expired():
            idle = [clock.advance() for rank, clock in clocks if rank.ending.reply is None]
            is_settled = all(seconds >= self._launch.settle for seconds in idle)
            if self._listen(0 if is_settled else TICK / 5):
                for _, clock in clocks:
                    clock.seconds = 0.0
            elif is_settled:
                return

    def _furthest(self) -> Ending:
        """The ending of a rank that is still at work; of one under test, if there is any."""
        unfinished = [rank.ending for rank in self._ranks if rank.ending.reply is None]
        return max(unfinished, key=lambda ending: bool(ending.stage.operation), default=Ending())

    def _allowed_silence(self, is_spare: bool) -> Deadline:
        if is_spare:
            return Deadline(_SPARE_SECONDS)
        return allowed_silence(self._furthest().stage, waiting.hang_timeout)

    def _death(self) -> Ending:
        ending = self._furthest()
        # A launcher takes a moment to pass a rank's status on.
        waiting.wait_until(lambda: self._status() is not None)
        status = self._status()
        ending.exit_code = 1 if status is None else status
        return ending

    def _await_exit(self) -> None:
        # A finale's first event starts the clock. Until then it is set-up.
        is_timed = self._launch.finale is None
        deadline = Deadline(waiting.hang_timeout * (1 if is_timed else SET_UP_FACTOR))
        while not deadline.expired():
            if not is_timed and any(rank.ending.events for rank in self._ranks):
                is_timed, deadline = True, Deadline(waiting.hang_timeout + (self._launch.timeout or 0))
            has_ended = self._status() is not None and not self._survivors()
            self._let_meet()
            if not self._listen(0 if has_ended else TICK / 5) and has_ended:
                break
        self._result.status = self._status()
        self._result.survivors = self._survivors()
        self._result.finale_events = [event for rank in self._ranks for event in rank.ending.events]
        if self._result.survivors:
            self._dump_stacks()

    def _survivors(self) -> list[int]:
        return [rank.index for rank in self._ranks if rank.index != self._spared and rank.is_alive()]

    def _listen(self, seconds: float) -> bool:
        """Take in what has come. Says whether anything had."""
        link.send(link.MessageKind.HEARTBEAT)
        by_channel = {rank.channel: rank for rank in self._ranks if not rank.hung_up}
        ready, _, _ = select.select([self._listener, *by_channel], [], [], seconds)
        for channel in ready:
            if channel is self._listener:
                self._ranks.append(_Rank(self._listener.accept()[0]))
            else:
                _read(by_channel[channel])
        if len(self._ranks) > self._launch.size:
            raise AdapterError(f"launch_command() starts more than the {self._launch.size} ranks asked for")
        return bool(ready)

    def _let_meet(self) -> None:
        waiting_pids = [rank.process.pid for rank in self._ranks if rank.is_waiting and rank.process]
        if len(waiting_pids) == self._launch.size:
            for rank in self._ranks:
                rank.is_waiting = False
                with contextlib.suppress(ConnectionError):
                    rank.channel.sendall(f"{' '.join(map(str, waiting_pids))}\n".encode())

    def _dump_stacks(self) -> None:
        for rank in self._ranks:
            if rank.process and rank.is_alive():
                os.write(2, f"rank {rank.index}:\n".encode() if rank.index >= 0 else b"a rank:\n")
                with contextlib.suppress(psutil.Error):
                    rank.process.send_signal(child.DUMP_STACKS)
                time.sleep(2 * TICK)


def _read(rank: _Rank) -> None:
    try:
        more = rank.channel.recv(1 << 16)
    except ConnectionError:
        more = b""
    rank.hung_up = not more
    rank.received += more
    for kind, payload in link.take_messages(rank.received):
        if kind == link.MessageKind.MEET:
            rank.is_waiting = True
            with contextlib.suppress(psutil.NoSuchProcess):
                rank.process = rank.process or psutil.Process(pickle.loads(payload))
        else:
            rank.ending.absorb(kind, payload)


def _reply_of(ending: Ending) -> child.Reply:
    assert ending.reply is not None
    reply: child.Reply = pickle.loads(ending.reply)
    return reply
