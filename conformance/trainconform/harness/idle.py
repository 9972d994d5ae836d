"""Measures how long a process has waited for another, whether it sleeps or spins."""

import math
import time

import psutil

from trainconform.harness.waiting import TICK


class IdleClock:
    """Counts the time that a process ran or slept, but not the time that it waited for a core or the disk.

    Advance it at least once a `TICK`, and set `seconds` to 0 whenever the process shows progress.
    """

    def __init__(self, pid: int, *tracers: int) -> None:
        """A process that spins under strace spends most of its time in the tracer."""
        self._clock, self._cpu, self.seconds = time.monotonic(), 0.0, 0.0
        self._pids = (pid, *tracers)
        self.advance()  # to take the first readings
        self.seconds = 0.0

    def advance(self) -> float:
        try:
            processes = [psutil.Process(pid) for pid in self._pids]
            clock, cpu = time.monotonic(), sum(sum(each.cpu_times()[:2]) for each in processes)
            status = processes[0].status()
        except psutil.NoSuchProcess:
            return math.inf
        if status == psutil.STATUS_ZOMBIE:
            return math.inf
        self.seconds += (
            min(clock - self._clock, TICK) if status == psutil.STATUS_SLEEPING else cpu - self._cpu
        )
        self._clock, self._cpu = clock, cpu
        return self.seconds
