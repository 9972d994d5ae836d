"""One simulated GPU: its streams, what the host knows of them, and the counters that tests read."""

import mmap
import os
import threading
from collections import Counter
from typing import NamedTuple

from standin.errors import INITIALIZATION_ERROR, CudaMistake, Mistake
from standin.host_memory import InFlight
from standin.ordering import AddressBook, Timeline

_FORKED = "CUDA was used in a child that was forked after CUDA had started"


class Copy(NamedTuple):
    direction: str  # "h2d", "d2h" or "d2d"
    nbytes: int
    pinned: bool  # whether the caller's own host memory is
    on_side_stream: bool


class _PerThread(threading.local):
    def __init__(self, timeline):
        self.timeline = timeline
        self.streams = []


class Gpu:
    def __init__(self, reverse_threads):
        self.syncs = 0
        self.syncs_by_thread = Counter()
        self.launches = 0  # array operations and raw kernels
        self.launches_by_kernel = Counter()  # raw kernels alone
        self.copies = []
        self.memory_limit = None
        self.live_bytes = 0
        self.reverse_threads = reverse_threads

        self.cupy = None
        self.owner_pid = None
        self.lock = threading.RLock()
        self.null = Timeline("the null stream")
        self.timelines = {self.null}
        self.current = _PerThread(self.null)
        self.addresses = AddressBook()
        self.in_flight = InFlight(self)
        self._mistakes = []
        self._used_by_child = None

    @property
    def mistakes(self):
        """Every mistake so far. That includes CUDA calls in forked children."""
        if self.owner_pid == os.getpid():
            with self.lock:
                self.in_flight.audit()
                if self._used_by_child[0]:
                    self._used_by_child[0] = 0
                    self.record(CudaMistake(INITIALIZATION_ERROR, _FORKED))
        return self._mistakes

    def record(self, mistake):
        """Note a mistake where nothing can be raised."""
        self._mistakes.append(Mistake(mistake) if isinstance(mistake, str) else mistake)

    def fail(self, mistake):
        mistake = Mistake(mistake) if isinstance(mistake, str) else mistake
        self.record(mistake)
        raise mistake

    def is_forked(self):
        return self.owner_pid not in (None, os.getpid())

    def enter(self):
        """Begin a CUDA call. Returns the lock to hold, which in a forked child might never come free."""
        if self.owner_pid != os.getpid():
            if self.owner_pid is not None:
                self._used_by_child[0] = 1
                self.fail(CudaMistake(INITIALIZATION_ERROR, _FORKED))
            self._used_by_child = mmap.mmap(-1, 1)  # shared with children
            self.owner_pid = os.getpid()
        return self.lock

    def queue(self, reads=(), writes=(), timeline=None):
        """Put work on these arrays on a stream, by default the current one. Returns its timeline."""
        timeline = timeline or self.current.timeline
        timeline.last_work = timeline.tick = timeline.tick + 1
        for array in reads:
            array._buffer.touch(timeline, *(array._span or array._find_span()), False)
        for array in writes:
            array._buffer.touch(timeline, *(array._span or array._find_span()), True)
        return timeline

    def count_copy(self, direction, nbytes, pinned, timeline):
        self.copies.append(Copy(direction, nbytes, pinned, timeline is not self.null))

    def count_sync(self):
        self.syncs += 1
        self.syncs_by_thread[threading.current_thread().name] += 1

    def wait(self, clock):
        """Block the host until `clock` is reached."""
        self.count_sync()
        self.learn(clock)

    def learn(self, clock):
        """Let the host know that `clock` is reached."""
        for timeline, tick in clock.items():
            timeline.complete = max(timeline.complete, tick)
        self.in_flight.land()

    def all_work(self):
        return {timeline: timeline.tick for timeline in self.timelines}

    def catch_up(self):
        """Complete all queued work, as time alone would. It is no sync."""
        with self.lock:
            self.learn(self.all_work())
