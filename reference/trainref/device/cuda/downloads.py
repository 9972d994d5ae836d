"""Copies from the GPU that training does not wait for.

Values are first copied within the GPU, on the computing stream, so the next step is free to change them. A
side stream waits for that copy's event, and then carries it to pinned memory.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trainref.device.base import Array, HostArray, Transfer, pair_rows
from trainref.device.cuda.pinned import pinned_bytes

# Pinning is slow and CuPy never unpins, so a state of any size passes through a buffer of this size.
_BUFFER_BYTES = 16 * 2**20


class Downloads:
    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._in_flight: list[tuple[Any, Array, HostArray]] = []  # an event, and what it keeps allocated
        self._lock = threading.Lock()

    def start_host_copy(self, arrays: Sequence[Array]) -> Callable[[], list[HostArray]]:
        try:
            copies = [array.copy() for array in arrays]
        except self._cupy.cuda.memory.OutOfMemoryError:
            # A save that makes training wait is better than none.
            hosts = [array.get() for array in arrays]
            return lambda: hosts
        copied = self._record(self._cupy.cuda.get_current_stream())
        arrived: list[HostArray] = []

        def fetch() -> list[HostArray]:
            self._stream.wait_event(copied)
            buffer = pinned_bytes(self._cupy, min(_BUFFER_BYTES, sum(copy.nbytes for copy in copies)))
            arrived.extend(self._through(buffer, copy) for copy in copies[len(arrived) :])
            copies.clear()
            return arrived

        return fetch

    def write_rows(
        self, source: Array, target: HostArray, runs: Sequence[range], on_arrival: Callable[[], None]
    ) -> Transfer:
        self.release_finished()
        copy = source.copy()
        self._stream.wait_event(self._record(self._cupy.cuda.get_current_stream()))
        try:
            for part, slot in pair_rows(copy, target, runs):
                part.get(stream=self._stream, out=slot, blocking=False)
        finally:
            arrived = self._record(self._stream)
            with self._lock:
                self._in_flight.append((arrived, copy, target))

        def wait() -> None:
            arrived.synchronize()
            on_arrival()

        return Transfer(wait)

    def release_finished(self) -> None:
        with self._lock:
            self._in_flight = [entry for entry in self._in_flight if not entry[0].done]

    def _through(self, buffer: HostArray, array: Array) -> HostArray:
        """Bring a contiguous array to ordinary host memory."""
        host = np.empty(array.shape, array.dtype)
        source, target = array.reshape(-1), host.reshape(-1)
        step = max(1, buffer.size // array.itemsize)
        for start in range(0, array.size, step):
            part = source[start : start + step]
            pinned = buffer[: part.nbytes].view(array.dtype)
            part.get(stream=self._stream, out=pinned, blocking=True)
            target[start : start + step] = pinned
        return host

    def _record(self, stream: Any) -> Any:
        event = self._cupy.cuda.Event(disable_timing=True)
        event.record(stream)
        return event
