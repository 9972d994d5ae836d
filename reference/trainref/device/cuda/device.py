"""One GPU as a device. Computing is done on CuPy's current stream, and copies on two streams of their own."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from trainref.device.base import Array, Device, HostArray, Transfer
from trainref.device.cuda.async_errors import AsyncErrors
from trainref.device.cuda.downloads import Downloads
from trainref.device.cuda.kernels import CudaKernels
from trainref.device.cuda.pinned import pinned_bytes
from trainref.device.cuda.uploads import Uploads
from trainref.device.places import CUDAPlace


class _ThreadState(threading.local):
    uses_gpu = False


class Gpu(Device):
    place: CUDAPlace

    def __init__(self, cupy: Any, number: int) -> None:
        self.name = f"gpu:{number}"
        self.place = CUDAPlace(number)
        self.xp = cupy
        self._handle = cupy.cuda.Device(number)
        self._thread = _ThreadState()
        self.use()
        self.kernels = kernels = CudaKernels(cupy)
        self._errors = AsyncErrors(cupy, kernels)
        self._uploads = Uploads(cupy)
        self._downloads = Downloads(cupy)

    def use(self) -> None:
        """Make this the calling thread's GPU. CUDA starts each thread on the first one."""
        if not self._thread.uses_gpu:
            self._handle.use()
            self._thread.uses_gpu = True

    def pinned_bytes(self, count: int) -> HostArray:
        return pinned_bytes(self.xp, count)

    def upload(self, host: HostArray) -> Array:
        return self._uploads.single(host)

    def upload_batch(self, hosts: Sequence[HostArray]) -> list[Array]:
        return self._uploads.batch(hosts)

    def download(self, array: Array) -> HostArray:
        host: HostArray = array.get()
        self._errors.raise_found()
        return host

    def start_host_copy(self, arrays: Sequence[Array]) -> Callable[[], list[HostArray]]:
        raise_if_invalid = self._errors.guard()
        fetch = self._downloads.start_host_copy(arrays)

        def on_host() -> list[HostArray]:
            self.use()
            copies = fetch()
            raise_if_invalid()
            return copies

        return on_host

    def write_rows(self, source: Array, target: HostArray, runs: Sequence[range]) -> Transfer:
        return self._downloads.write_rows(source, target, runs, on_arrival=self._errors.guard())

    def synchronize(self) -> None:
        self._handle.synchronize()
        self._downloads.release_finished()
        self._errors.raise_found()

    def check_indices(
        self, indices: Array, allowed: range, error: Callable[[int], Exception], ignored: int | None = None
    ) -> None:
        self._errors.check(indices.astype(np.int64, copy=False), allowed, error, ignored)

    def raise_async_error(self) -> None:
        self._errors.raise_found()

    @contextmanager
    def timed(self) -> Iterator[Callable[[], float | None]]:
        cuda = self.xp.cuda
        start, end = cuda.Event(), cuda.Event()
        start.record()
        yield lambda: cuda.get_elapsed_time(start, end) / 1000 if end.done else None
        end.record()
