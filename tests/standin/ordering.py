"""Which work is sure to come before which, by vector clocks, and the memory that depends on it.

Work is ordered before a stream's next work if it is on that stream, if the stream has waited for an event
that follows it, or if the host already knows it to be complete. The host's threads share that knowledge.
"""

import bisect
import weakref

from standin.errors import OutOfMemoryError


class Timeline:
    """One stream's work, numbered by ticks."""

    __slots__ = ("awaited", "complete", "last_work", "name", "tick")

    def __init__(self, name):
        self.name = name
        self.tick = 0
        self.last_work = 0  # recording an event takes a tick, but touches no memory
        self.complete = 0  # as far as the host knows
        self.awaited = {}

    def clock(self):
        """Return the latest tick of each timeline that is complete once this one's queued work is."""
        return {**self.awaited, self: self.tick}

    def wait_for(self, clock):
        for other, tick in clock.items():
            self.awaited[other] = max(tick, self.awaited.get(other, 0))

    def follows(self, other, tick):
        return other is self or tick <= other.complete or tick <= self.awaited.get(other, 0)


class Memory:
    """An allocation, with the latest tick at which each stream read or wrote each range of its bytes."""

    __slots__ = ("__weakref__", "accesses", "gpu", "nbytes")

    def check_order(self, timeline, start, stop, writes):
        for access, tick in list(self.accesses.items()):
            other, other_start, other_stop, other_writes = access
            if tick <= other.complete:
                del self.accesses[access]
                continue
            conflicts = (writes or other_writes) and max(start, other_start) < min(stop, other_stop)
            if conflicts and not timeline.follows(other, tick):
                kind = f"{'write' if writes else 'read'}-after-{'write' if other_writes else 'read'}"
                self.gpu.fail(
                    f"{kind}: {timeline.name} uses bytes {start} to {stop} of a {self.nbytes}-byte buffer "
                    f"without waiting for {other.name}"
                )


class Buffer(Memory):
    """Device memory from the pool of the stream that was current when it was allocated."""

    __slots__ = ("allocated_at", "is_exposed", "is_shared", "owner", "values")

    def __init__(self, gpu, owner, values):
        self.gpu = gpu
        self.is_shared = self.is_exposed = False
        self.nbytes = 0
        if gpu.memory_limit is not None and gpu.live_bytes + values.nbytes > gpu.memory_limit:
            raise OutOfMemoryError(values.nbytes, gpu.live_bytes, gpu.memory_limit)
        self.nbytes = values.nbytes
        gpu.live_bytes += self.nbytes
        self.values = values
        self.owner = owner
        self.allocated_at = owner.last_work
        self.accesses = {}

    @property
    def address(self):
        return self.values.ctypes.data

    def touch(self, timeline, start, stop, writes):
        """Note an access by the work that `timeline` has just queued."""
        if timeline is not self.owner or self.is_shared:
            if timeline not in self.gpu.timelines:
                self.gpu.fail("an array of one stand-in was used with another")
            self.check_order(timeline, start, stop, writes)
            if start < stop and not timeline.follows(self.owner, self.allocated_at):
                self.gpu.fail(
                    f"{timeline.name} uses a {self.nbytes}-byte buffer without waiting for its allocation on "
                    f"{self.owner.name}, whose earlier work may still be using that memory"
                )
            self.is_shared = True
        self.accesses[timeline, start, stop, writes] = timeline.tick

    def __del__(self):
        # No lock: the collector may run this at any point, and in a forked child.
        self.gpu.live_bytes -= self.nbytes
        if not self.is_shared or self.gpu.is_forked():
            return
        for (other, start, stop, _), tick in self.accesses.items():
            if start < stop and not self.owner.follows(other, tick):
                self.gpu.record(
                    f"a {self.nbytes}-byte buffer was freed while {other.name} may be using it; "
                    f"the pool can hand it to the next work on {self.owner.name}"
                )
                return


class AddressBook:
    """The allocations whose address the program has seen. Freed ones stay until their place is reused."""

    def __init__(self):
        self._starts = []
        self._entries = {}

    def add(self, memory):
        start, stop = memory.address, memory.address + memory.nbytes
        first, last = bisect.bisect_left(self._starts, start), bisect.bisect_left(self._starts, stop)
        if first and self._entries[self._starts[first - 1]][0] > start:
            first -= 1
        for stale in self._starts[first:last]:
            del self._entries[stale]
        self._starts[first:last] = [start]
        self._entries[start] = stop, weakref.ref(memory)

    def find(self, address):
        """Return a weak reference to the allocation that holds or held `address`, or None."""
        position = bisect.bisect_right(self._starts, address)
        if not position:
            return None
        stop, reference = self._entries[self._starts[position - 1]]
        return reference if address < stop else None
