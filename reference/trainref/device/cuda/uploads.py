"""Copies to the GPU.

A batch goes host -> pinned buffer -> staging buffer on the copy stream, beside the steps before it, and from
there into new arrays on the computing stream. The last hop is needed because CuPy pools memory by stream: an
array of the copy stream's would be handed out again, once freed, while a step still reads it.
"""

import itertools
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainref.device.base import Array, HostArray
from trainref.device.cuda.pinned import pinned_bytes

# A host that is this far ahead, by both measures, waits for the oldest batch while the GPU has the others.
_BATCHES_AHEAD = 4
_BYTES_AHEAD = 256 * 2**20
# CuPy stages an upload in pinned memory that it never gives back, so larger ones go without, and wait.
_LARGEST_STAGED_BYTES = 64 * 2**20
_ALIGNMENT = 256


class _Slot:
    """The buffers for one batch."""

    def __init__(self, cupy: Any, stream: Any, capacity: int) -> None:
        self.pinned = pinned_bytes(cupy, capacity)
        with stream:
            self.staging = cupy.empty(capacity, np.uint8)
        self.arrived = cupy.cuda.Event(disable_timing=True)
        self.emptied = cupy.cuda.Event(disable_timing=True)


class Uploads:
    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._slots: deque[_Slot] = deque()  # the one that was used longest ago comes first
        self._lock = threading.Lock()

    def single(self, host: HostArray) -> Array:
        """Upload on the computing stream. The caller may change `host` at once."""
        native = host.dtype.newbyteorder("=")
        if host.nbytes > _LARGEST_STAGED_BYTES:
            array = self._cupy.empty(host.shape, native)
            array.set(host.astype(native, copy=False))
            self._cupy.cuda.get_current_stream().synchronize()
            return array
        # CuPy reads pinned memory later instead of now, and an array that owns its memory is not pinned.
        # It also sets a 0-d array by a fill, which loses the sign of zero.
        private = host.astype(native, order="C", copy=not host.flags.owndata)
        return self._cupy.asarray(private) if host.ndim else self._cupy.asarray(private[None]).reshape(())

    def batch(self, hosts: Sequence[HostArray]) -> list[Array]:
        sizes = (-(-host.nbytes // _ALIGNMENT) * _ALIGNMENT for host in hosts)
        *starts, total = itertools.accumulate(sizes, initial=0)
        if not total:
            return [self.single(host) for host in hosts]
        computing = self._cupy.cuda.get_current_stream()
        with self._lock:
            slot = self._free_slot(total)
            for host, start in zip(hosts, starts, strict=True):
                _shaped_like(host, slot.pinned, start)[...] = host
            try:
                slot.staging[:total].set(slot.pinned[:total], stream=self._stream)
                slot.arrived.record(self._stream)
                computing.wait_event(slot.arrived)
                arrays = [
                    _shaped_like(host, slot.staging, start).copy()
                    for host, start in zip(hosts, starts, strict=True)
                ]
                slot.emptied.record(computing)
            except BaseException:
                self._cupy.cuda.Device().synchronize()  # no event says when this slot is free
                raise
        return arrays

    def _free_slot(self, needed_bytes: int) -> _Slot:
        slots = self._slots
        oldest = None
        if slots and slots[0].emptied.done:
            oldest = slots.popleft()
        elif len(slots) >= _BATCHES_AHEAD and sum(slot.pinned.size for slot in slots) >= _BYTES_AHEAD:
            slots[0].emptied.synchronize()
            oldest = slots.popleft()
        if oldest is None or oldest.pinned.size < needed_bytes:
            oldest = _Slot(self._cupy, self._stream, capacity=1 << (needed_bytes - 1).bit_length())
        slots.append(oldest)
        return oldest


def _shaped_like(host: HostArray, buffer: Array, start: int) -> Array:
    return buffer[start : start + host.nbytes].view(host.dtype.newbyteorder("=")).reshape(host.shape)
