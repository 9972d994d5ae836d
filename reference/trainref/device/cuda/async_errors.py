"""Reports out-of-range indices, which CuPy would silently wrap around, without making each step wait.

A kernel notes the first one in pinned memory. The host looks there after each read and before each optimizer
step, so no value that was computed from a bad index reaches the user or a file.
"""

import itertools
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from trainref.device.base import Array, HostArray
from trainref.device.cuda.kernels import CudaKernels
from trainref.device.cuda.pinned import pinned_bytes

# CUDA lets the host get about a thousand launches ahead.
_CHECKS_REMEMBERED = 4096
_NOTE = "The GPU found this after the call had returned. All that it has computed since may be wrong."


class AsyncErrors:
    def __init__(self, cupy: Any, kernels: CudaKernels) -> None:
        self._cupy = cupy
        self._kernels = kernels
        self._serials = itertools.count(1)
        self._recent: deque[tuple[int, Callable[[int], Exception]]] = deque(maxlen=_CHECKS_REMEMBERED)
        self._record = self._new_record()

    def check(
        self, indices: Array, allowed: range, error: Callable[[int], Exception], ignored: int | None
    ) -> None:
        self.raise_found()
        serial = next(self._serials)
        self._recent.append((serial, error))
        self._kernels.flag_bad_index(indices, allowed, ignored, self._record, serial)

    def raise_found(self) -> None:
        """Raise the error that has been found, once."""
        record = self._record
        if record[0]:
            error = self._error(record)
            self._record = self._new_record()
            raise error

    def guard(self) -> Callable[[], None]:
        """Return a function to call after reading the current values. It raises if they are invalid."""
        record, now = self._record, next(self._serials)

        def raise_if_invalid() -> None:
            if 0 < record[0] < now:
                raise self._error(record)

        return raise_if_invalid

    def _new_record(self) -> HostArray:
        """The serial number of the check that failed, or 0, and the index that it found."""
        record = pinned_bytes(self._cupy, 16).view(np.int64)
        record[...] = 0
        return record

    def _error(self, record: HostArray) -> Exception:
        self._cupy.cuda.Device().synchronize()  # the kernel may be halfway through the record
        serial, index = record.tolist()
        make = dict(self._recent.copy()).get(serial)
        error = IndexError(f"index {index} is out of range") if make is None else make(index)
        error.add_note(_NOTE)
        return error
