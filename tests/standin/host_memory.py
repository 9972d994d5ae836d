"""Pinned memory, and the device's reads and writes of host memory that the host has not yet waited for."""

import ctypes
import operator
import weakref
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import numpy as np

from standin.errors import Mistake
from standin.ordering import Memory

# As floats of any width these bytes are NaN.
POISON = 0xFF
# Integers of -1 would pass for valid indices, so they get other bytes.
INTEGER_POISON = 0xA5


def poison_for(dtype):
    return INTEGER_POISON if dtype.kind in "iu" else POISON


def bytes_of(array):
    """Return a dense array's memory as bytes, without a copy."""
    return array.ravel("K").view(np.uint8)


class PinnedBlock(Memory):
    __slots__ = ("address", "bytes", "kernel_uses")

    def __init__(self, gpu, nbytes):
        self.gpu = gpu
        self.nbytes = nbytes
        self.bytes = np.full(nbytes, POISON, np.uint8)
        self.address = self.bytes.ctypes.data
        self.accesses = {}
        self.kernel_uses = {}

    def touch(self, timeline, start, stop, writes):
        self.check_order(timeline, start, stop, writes)
        self.accesses[timeline, start, stop, writes] = timeline.tick

    def free(self):
        uses = [(access[0], tick) for access, tick in list(self.accesses.items())]
        for timeline, tick in [*uses, *self.kernel_uses.items()]:
            if tick > timeline.complete and not self.gpu.is_forked():
                self.gpu.record(f"pinned memory was freed while {timeline.name} may be using it")
                return


class PinnedMemoryPointer:
    @property
    def ptr(self):
        return ctypes.addressof(self)

    def size(self):
        return ctypes.sizeof(self)


@cache
def _pointer_type(nbytes):
    # Before Python 3.12, a class can offer the buffer protocol only by inheriting it.
    return type("PinnedMemoryPointer", (ctypes.c_byte * nbytes, PinnedMemoryPointer), {})


def alloc_pinned_memory(gpu, size, /):
    size = operator.index(size)
    if size < 0:
        raise OverflowError("can't convert negative value to size_t")
    with gpu.enter():
        # CuPy's pool rounds up to a power of two, and the buffer has that length.
        block = PinnedBlock(gpu, size and max(512, 1 << (size - 1).bit_length()))
        pointer = _pointer_type(block.nbytes).from_address(block.address)
        weakref.finalize(pointer, block.free).atexit = False
        if size:
            gpu.addresses.add(block)
        return pointer


def pinned_block(gpu, host):
    """Return the pinned block that a host array lies in, or None."""
    reference = gpu.addresses.find(host.ctypes.data)
    memory = reference and reference()
    return memory if isinstance(memory, PinnedBlock) else None


@dataclass(eq=False)
class _Transfer:
    timeline: object
    tick: int
    host: np.ndarray  # the bytes that are read or written
    arriving: np.ndarray | None  # None for a read
    where: np.ndarray | bool  # which of them are written
    expected: np.ndarray | None  # what they must still hold at the end; None if the host may change them
    keeps_alive: object

    def __post_init__(self):
        self.start = self.host.ctypes.data
        self.stop = self.start + self.host.size


class InFlight:
    """The transfers that are not known to be complete, oldest first."""

    def __init__(self, gpu):
        self._gpu = gpu
        self._transfers = []

    def as_device_sees(self, host):
        """Return a copy of these bytes as they will be after the queued writes."""
        seen, start = host.copy(), host.ctypes.data
        for transfer in self._overlapping(host):
            if transfer.arriving is not None:
                first, last = max(start, transfer.start), min(start + host.size, transfer.stop)
                part = slice(first - transfer.start, last - transfer.start)
                where = True if transfer.where is True else transfer.where[part]
                np.copyto(seen[first - start : last - start], transfer.arriving[part], where=where)
        return seen

    def read(self, timeline, block, source, keep_alive):
        """Queue a read of a pinned array. Returns the bytes that the device gets."""
        host = self._claim(timeline, block, source, writes=False)
        for transfer in self._overlapping(host):
            self._check_unchanged(transfer)
        held = (block, source if keep_alive else None)
        self._transfers.append(_Transfer(timeline, timeline.tick, host, None, True, host.copy(), held))
        return self.as_device_sees(host)

    def write(self, timeline, block, target, arriving):
        """Queue a copy into a host array. Until it lands, the array holds poison."""
        host = bytes_of(target) if block is None else self._claim(timeline, block, target, writes=True)
        self._change(host, poison_for(target.dtype), True)
        self._transfers.append(_Transfer(timeline, timeline.tick, host, arriving, True, host.copy(), block))

    def write_from_kernel(self, timeline, block, before, after):
        """Queue the changes that a kernel made to its copy of a block. The host may poll the old values."""
        block.kernel_uses[timeline] = timeline.tick
        changed = before != after
        if changed.any():
            positions = np.flatnonzero(changed)
            block.touch(timeline, int(positions[0]), int(positions[-1]) + 1, True)
            self._transfers.append(
                _Transfer(timeline, timeline.tick, block.bytes, after, changed, None, block)
            )

    def land(self):
        """Finish the transfers that the host now knows to be complete."""
        for transfer in [each for each in self._transfers if each.tick <= each.timeline.complete]:
            self._transfers.remove(transfer)
            self._check_unchanged(transfer)
            if transfer.arriving is not None:
                self._change(transfer.host, transfer.arriving, transfer.where)

    def audit(self):
        """Record what the host has changed too soon, without waiting for the copies to land."""
        for transfer in list(self._transfers):
            with suppress(Mistake):
                self._check_unchanged(transfer)

    def _claim(self, timeline, block, array, writes):
        # The result views the block and not `array`, so that the program can still free its memory too soon.
        start = array.ctypes.data - block.address
        block.touch(timeline, start, start + array.nbytes, writes)
        return block.bytes[start : start + array.nbytes]

    def _overlapping(self, host):
        start = host.ctypes.data
        return [each for each in self._transfers if each.start < start + host.size and start < each.stop]

    def _change(self, host, values, where):
        """Write on the device's behalf, so that other transfers do not blame the host."""
        watchers = [each for each in self._overlapping(host) if each.expected is not None]
        for transfer in watchers:
            self._check_unchanged(transfer)
        np.copyto(host, values, where=where)
        for transfer in watchers:
            transfer.expected = transfer.host.copy()

    def _check_unchanged(self, transfer):
        if transfer.expected is not None and not np.array_equal(transfer.host, transfer.expected):
            transfer.expected = None
            end = "source" if transfer.arriving is None else "target"
            self._gpu.fail(
                f"the host changed the {end} of a {transfer.host.size}-byte copy on {transfer.timeline.name} "
                "before it had waited for that copy"
            )
