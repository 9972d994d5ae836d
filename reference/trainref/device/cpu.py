"""The CPU as a device: NumPy, with all work done by the time that a call returns."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from trainref.device import compiled
from trainref.device.base import Array, Device, HostArray, Transfer, pair_rows
from trainref.device.cpu_kernels import CpuKernels
from trainref.device.places import CPUPlace


class Cpu(Device):
    name = "cpu"
    place = CPUPlace()
    xp = np
    kernels = CpuKernels()

    def upload(self, host: HostArray) -> Array:
        return np.asarray(host)

    def upload_batch(self, hosts: Sequence[HostArray]) -> list[Array]:
        return [host if host.flags.writeable else host.copy() for host in hosts]

    def download(self, array: Array) -> HostArray:
        return np.asarray(array)

    def start_host_copy(self, arrays: Sequence[Array]) -> Callable[[], list[HostArray]]:
        copies = [np.array(array, order="C") for array in arrays]
        return lambda: copies

    def write_rows(self, source: Array, target: HostArray, runs: Sequence[range]) -> Transfer:
        rows = source.copy() if np.may_share_memory(source, target) else source
        for part, slot in pair_rows(rows, target, runs):
            slot[...] = part
        return Transfer(wait=lambda: None)

    def synchronize(self) -> None:
        """Nothing is ever under way."""

    def check_indices(
        self, indices: Array, allowed: range, error: Callable[[int], Exception], ignored: int | None = None
    ) -> None:
        loops, spare = compiled.library(), allowed.start if ignored is None else ignored
        if loops and allowed and loops.are_allowed((indices, allowed.start, allowed.stop, spare)):
            return
        if isinstance(indices, compiled.Placeholder):
            indices.note_check(self.check_indices, (indices, allowed, error, ignored))
            return
        flat = indices.ravel()
        # These are several times quicker than `min` and `max` on a batch's few indices.
        if flat.size and (flat[flat.argmin()] < allowed.start or flat[flat.argmax()] >= allowed.stop):
            outside = indices[(indices < allowed.start) | (indices >= allowed.stop)]
            if (found := outside[outside != ignored]).size:
                raise error(int(found[0]))

    def raise_async_error(self) -> None:
        """Every error was raised at once."""

    @contextmanager
    def timed(self) -> Iterator[Callable[[], float | None]]:
        started = time.perf_counter()
        yield lambda: ended - started
        ended = time.perf_counter()


CPU = Cpu()
