"""The thread that watches a rank's waits. It says whom a long one is for, and ends one that is too long.

It is a thread because the rank that knows the cause is the one that hangs, and because MPI's start and
NCCL block in C. Time is counted in its own ticks, so a job that was suspended as a whole has not waited.
"""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from trainref.distributed import stopping
from trainref.distributed.activity import Progress, is_saving, users_line
from trainref.distributed.limits import Limits
from trainref.distributed.roll_call import RollCall, Status
from trainref.distributed.signals import SignalListener

# All in seconds.
FIRST_REPORT = 30.0  # and again whenever the wait has doubled
_TICK = 0.1
_LONGEST_TICK = 1.0
_BETWEEN_ROLL_CALLS = 0.5
_ANSWERS_LAST = 3.0
_AFTER_A_STOP = 2.0  # for a slow rank to show that it is at work

EXIT = "its exit"
_MOST_NAMED = 8
_HOW_TO_WAIT_LONGER = "To wait longer, set TRAINREF_{0} or init_parallel_env({1}=...), in seconds."


@dataclass(slots=True, eq=False)
class Wait:
    operation: str
    is_over: Callable[[], bool] | None = None
    """For one that the rank does not stand in: work that it has left to the GPU."""


@dataclass
class _Watched:
    """A wait, and the seconds into it at which things happened."""

    wait: Wait
    next_report: float
    seconds: float = 0.0
    asked_at: float = 0.0
    worked_at: float = 0.0
    saved_at: float = 0.0
    stopped_at: float = math.inf


class Watchdog:
    def __init__(self, rank: int, size: int, limits: Limits) -> None:
        self.rank, self.size, self.limits = rank, size, limits
        self.wait: Wait | None = None
        self.gpu_wait: Wait | None = None  # the newest, which ends after all earlier ones
        self.thread = threading.get_ident()  # the one that makes the joint calls
        self.roll_call: RollCall | None = None
        self.abort: Callable[[], NoReturn] = lambda: os._exit(1)
        self.has_left = False  # the last meeting is over, and the others may be waiting in MPI's own code
        self._is_running = False
        self._progress = Progress()
        self._answers: dict[int, tuple[float, Status]] = {}
        self._sampled_at = 0.0
        self._watched: _Watched | None = None

    def start(self) -> None:
        self._signals, self._is_running = SignalListener(), True
        with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread in an exit handler
            threading.Thread(target=self._run, name="trainref-watchdog", daemon=True).start()

    def stop(self) -> None:
        self._is_running = False

    def _run(self) -> None:
        before = time.monotonic()
        while self._is_running:
            time.sleep(_TICK)
            now = time.monotonic()
            self._tick(min(now - before, _LONGEST_TICK))
            before = now

    def _tick(self, seconds: float) -> None:
        self._signals.seconds_since_last()
        watched = self._follow(seconds)
        askers, answers = self.roll_call.listen() if self.roll_call else ([], {})
        period = min(_BETWEEN_ROLL_CALLS, self.limits.timeout / 4)
        asks = watched is not None and watched.seconds - watched.asked_at >= period
        if askers or asks:
            answers[self.rank] = self._own_status()
        elif time.monotonic() - self._sampled_at > _ANSWERS_LAST:
            self._progress.forget()
        if self.roll_call:
            for rank in askers:
                self.roll_call.answer(rank, answers[self.rank])
            if asks:
                self.roll_call.ask()
        if watched is not None:
            watched.asked_at = watched.seconds if asks else watched.asked_at
            self._take_in(answers, watched)
            self._judge(watched)

    def _follow(self, seconds: float) -> _Watched | None:
        """Add the seconds to the wait of the last tick, or begin on a new one."""
        watched = self._watched
        if watched is not None and self._is_under_way(watched.wait):
            watched.seconds += seconds
        else:
            wait = next((each for each in (self.wait, self.gpu_wait) if self._is_under_way(each)), None)
            self._watched = None if wait is None else _Watched(wait, FIRST_REPORT)
            self._answers.clear()
        return self._watched

    def _is_under_way(self, wait: Wait | None) -> bool:
        return wait is not None and (wait is self.wait if wait.is_over is None else not wait.is_over())

    def _own_status(self) -> Status:
        is_waiting = self._watched is not None
        self._progress.sample(None if is_waiting else self.thread)
        self._sampled_at = time.monotonic()
        return Status(
            is_waiting=is_waiting,
            line=users_line(self.thread),
            progress=self._progress.count,
            is_saving=is_saving(),
            is_stopping=stopping.requested_at() is not None,
            seconds_since_signal=self._signals.seconds_since_last(),
        )

    def _take_in(self, answers: dict[int, Status], watched: _Watched) -> None:
        for rank, status in answers.items():
            if rank in self._answers and status.progress > self._answers[rank][1].progress:
                watched.worked_at = watched.seconds
            if status.is_saving:
                watched.saved_at = watched.seconds
            # A signal from before this wait is its handler's business, which may be a long one.
            if status.is_stopping or status.seconds_since_signal < watched.seconds - _BETWEEN_ROLL_CALLS:
                watched.stopped_at = min(watched.stopped_at, watched.seconds)
            self._answers[rank] = watched.seconds, status

    def _judge(self, watched: _Watched) -> None:
        seconds, (timeout, grace) = watched.seconds, self.limits
        # When the others are done, one rank may go on alone for hours, to evaluate or export.
        if seconds - (watched.worked_at if watched.wait.operation == EXIT else 0) >= timeout:
            advice = _HOW_TO_WAIT_LONGER.format("TIMEOUT", "timeout")
            self._end_job(watched, f"That is the timeout, which ends the job. {advice}")
        idle = seconds - max(watched.worked_at, watched.saved_at)
        if idle >= grace and seconds - watched.stopped_at >= _AFTER_A_STOP:
            advice = _HOW_TO_WAIT_LONGER.format("GRACE", "grace")
            self._end_job(
                watched, f"The job was told to stop, and cannot end its step, so it fails. {advice}"
            )
        if seconds >= watched.next_report:
            watched.next_report *= 2
            _say(f"{self._account(watched)} The timeout is {timeout:g} s.")

    def _end_job(self, watched: _Watched, reason: str) -> NoReturn:
        _say(f"{self._account(watched)} {reason}")
        self.abort()

    def _account(self, watched: _Watched) -> str:
        line = users_line(self.thread)
        place = f"at {watched.wait.operation}{f' ({line})' if line else ''}"
        if self.has_left:
            return f"Rank {self.rank} has kept the job waiting for {watched.seconds:.0f} s, {place}."
        opening = f"Rank {self.rank} has waited {watched.seconds:.0f} s"
        others = [rank for rank in range(self.size) if rank != self.rank]
        if self.roll_call is None:
            hint = " A rank that is waiting too says so." if len(others) > 1 else ""
            return f"{opening} for rank {_listed(others, ' or ')}, {place}.{hint}"
        fresh = {
            rank: each for rank, (at, each) in self._answers.items() if watched.seconds - at < _ANSWERS_LAST
        }
        late = [rank for rank in others if rank not in fresh or not fresh[rank].is_waiting]
        if not late:
            return (
                f"{opening} {place}. All other ranks are waiting too, so the link between them may be stuck."
            )
        details = [_whereabouts(rank, fresh.get(rank)) for rank in late[:_MOST_NAMED]]
        return " ".join([f"{opening} for rank {_listed(late, ', rank ')}, {place}.", *details])


def _whereabouts(rank: int, status: Status | None) -> str:
    if status is None:
        return f"Rank {rank} does not answer: it is stopped, gone, or in native code that blocks Python."
    return (
        f"Rank {rank} is at {status.line}." if status.line else f"Rank {rank} is outside the script's code."
    )


def _listed(ranks: list[int], separator: str) -> str:
    more = f"{separator}... ({len(ranks)} in all)" if len(ranks) > _MOST_NAMED else ""
    return separator.join(map(str, ranks[:_MOST_NAMED])) + more


def _say(text: str) -> None:
    # Not through logging or sys.stderr, which scripts often silence on all ranks but one.
    with contextlib.suppress(OSError):
        os.write(2, f"{text}\n".encode(errors="backslashreplace"))
