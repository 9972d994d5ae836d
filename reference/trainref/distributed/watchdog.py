"""A thread that reports which rank a long wait is for, and aborts the job if the wait is too long.

It is a thread because the rank that knows the cause is the one that hangs, and because MPI's start and NCCL
block in C. It counts time in its own ticks, so the time for which a whole job is suspended does not count.
"""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from trainref.distributed.activity import ProgressCounter, is_saving, user_line
from trainref.distributed.signals import SignalListener, is_stop_requested
from trainref.distributed.status import RankStatus, StatusExchange
from trainref.distributed.timeouts import Timeouts

# All in seconds.
FIRST_REPORT = 30.0  # and again whenever the wait has doubled
_TICK = 0.1
_LONGEST_TICK = 1.0
_POLL_INTERVAL = 0.5
_ANSWER_LIFETIME = 3.0
_STOP_DELAY = 2.0  # time for a slow rank to show progress

EXIT = "its exit"
_MAX_NAMED = 8
_HOW_TO_WAIT_LONGER = "To wait longer, set TRAINREF_{0} or init_parallel_env({1}=...), in seconds."


@dataclass(slots=True, eq=False)
class PendingWait:
    operation: str
    is_over: Callable[[], bool] | None = None
    """Set for work on the GPU, during which the rank does not block."""


@dataclass
class _WaitTimes:
    """A wait, and how many seconds into it each event happened."""

    wait: PendingWait
    next_report: float
    seconds: float = 0.0
    asked_at: float = 0.0
    worked_at: float = 0.0
    saved_at: float = 0.0
    stopped_at: float = math.inf


class Watchdog:
    def __init__(self, rank: int, size: int, timeouts: Timeouts) -> None:
        self.rank, self.size, self.timeouts = rank, size, timeouts
        self.wait: PendingWait | None = None
        self.gpu_wait: PendingWait | None = None  # the newest, which ends after all earlier ones
        self.thread = threading.get_ident()  # the thread that calls the collectives
        self.status_exchange: StatusExchange | None = None
        self.abort: Callable[[], NoReturn] = lambda: os._exit(1)
        self.has_left = False  # the last collective is over, and the others may be waiting inside MPI
        self._is_running = False
        self._progress = ProgressCounter()
        self._answers: dict[int, tuple[float, RankStatus]] = {}
        self._sampled_at = 0.0
        self._watched: _WaitTimes | None = None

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
        askers, answers = self.status_exchange.listen() if self.status_exchange else ([], {})
        period = min(_POLL_INTERVAL, self.timeouts.timeout / 4)
        asks = watched is not None and watched.seconds - watched.asked_at >= period
        if askers or asks:
            answers[self.rank] = self._own_status()
        elif time.monotonic() - self._sampled_at > _ANSWER_LIFETIME:
            self._progress.forget()
        if self.status_exchange:
            for rank in askers:
                self.status_exchange.answer(rank, answers[self.rank])
            if asks:
                self.status_exchange.ask()
        if watched is not None:
            watched.asked_at = watched.seconds if asks else watched.asked_at
            self._record_answers(answers, watched)
            self._check_deadlines(watched)

    def _follow(self, seconds: float) -> _WaitTimes | None:
        """Add the seconds to the wait of the last tick, or start timing a new one."""
        watched = self._watched
        if watched is not None and self._is_under_way(watched.wait):
            watched.seconds += seconds
        else:
            wait = next((each for each in (self.wait, self.gpu_wait) if self._is_under_way(each)), None)
            self._watched = None if wait is None else _WaitTimes(wait, FIRST_REPORT)
            self._answers.clear()
        return self._watched

    def _is_under_way(self, wait: PendingWait | None) -> bool:
        return wait is not None and (wait is self.wait if wait.is_over is None else not wait.is_over())

    def _own_status(self) -> RankStatus:
        is_waiting = self._watched is not None
        self._progress.sample(None if is_waiting else self.thread)
        self._sampled_at = time.monotonic()
        return RankStatus(
            is_waiting=is_waiting,
            line=user_line(self.thread),
            progress=self._progress.count,
            is_saving=is_saving(),
            is_stopping=is_stop_requested(),
            seconds_since_signal=self._signals.seconds_since_last(),
        )

    def _record_answers(self, answers: dict[int, RankStatus], watched: _WaitTimes) -> None:
        for rank, status in answers.items():
            if rank in self._answers and status.progress > self._answers[rank][1].progress:
                watched.worked_at = watched.seconds
            if status.is_saving:
                watched.saved_at = watched.seconds
            # Ignore a signal from before this wait: its handler may legitimately take long.
            if status.is_stopping or status.seconds_since_signal < watched.seconds - _POLL_INTERVAL:
                watched.stopped_at = min(watched.stopped_at, watched.seconds)
            self._answers[rank] = watched.seconds, status

    def _check_deadlines(self, watched: _WaitTimes) -> None:
        seconds, (timeout, grace) = watched.seconds, self.timeouts
        # When the others are done, one rank may go on alone for hours, to evaluate or export.
        if seconds - (watched.worked_at if watched.wait.operation == EXIT else 0) >= timeout:
            advice = _HOW_TO_WAIT_LONGER.format("TIMEOUT", "timeout")
            self._end_job(watched, f"That is the timeout, which ends the job. {advice}")
        idle = seconds - max(watched.worked_at, watched.saved_at)
        if idle >= grace and seconds - watched.stopped_at >= _STOP_DELAY:
            advice = _HOW_TO_WAIT_LONGER.format("GRACE", "grace")
            self._end_job(watched, f"The job was told to stop and cannot end its step, so it fails. {advice}")
        if seconds >= watched.next_report:
            watched.next_report *= 2
            _print(f"{self._describe_wait(watched)} The timeout is {timeout:g} s.")

    def _end_job(self, watched: _WaitTimes, reason: str) -> NoReturn:
        _print(f"{self._describe_wait(watched)} {reason}")
        self.abort()

    def _describe_wait(self, watched: _WaitTimes) -> str:
        line = user_line(self.thread)
        place = f"at {watched.wait.operation}{f' ({line})' if line else ''}"
        if self.has_left:
            return f"Rank {self.rank} has kept the job waiting for {watched.seconds:.0f} s, {place}."
        opening = f"Rank {self.rank} has waited {watched.seconds:.0f} s"
        others = [rank for rank in range(self.size) if rank != self.rank]
        if self.status_exchange is None:
            hint = " A rank that is waiting too says so." if len(others) > 1 else ""
            return f"{opening} for rank {_listed(others, ' or ')}, {place}.{hint}"
        fresh = {
            rank: each
            for rank, (at, each) in self._answers.items()
            if watched.seconds - at < _ANSWER_LIFETIME
        }
        late = [rank for rank in others if rank not in fresh or not fresh[rank].is_waiting]
        if not late:
            return f"{opening} {place}. All other ranks are waiting too, so the network may be stuck."
        details = [_describe_rank(rank, fresh.get(rank)) for rank in late[:_MAX_NAMED]]
        return " ".join([f"{opening} for rank {_listed(late, ', rank ')}, {place}.", *details])


def _describe_rank(rank: int, status: RankStatus | None) -> str:
    if status is None:
        return f"Rank {rank} does not answer: it is stopped, gone, or in native code that blocks Python."
    place = f"at {status.line}" if status.line else "outside the script's code"
    return f"Rank {rank} is {place}."


def _listed(ranks: list[int], separator: str) -> str:
    more = f"{separator}... ({len(ranks)} in all)" if len(ranks) > _MAX_NAMED else ""
    return separator.join(map(str, ranks[:_MAX_NAMED])) + more


def _print(text: str) -> None:
    # Not through logging or sys.stderr, which scripts often silence on all ranks but one.
    with contextlib.suppress(OSError):
        os.write(2, f"{text}\n".encode(errors="backslashreplace"))
