"""Copies of arrays between the host, pinned memory and the GPU."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from trainref.device import cuda
from trainref.device.base import Array, Device, HostArray
from trainref.device.cpu import CPU
from trainref.device.current import device_of
from trainref.device.places import CUDAPinnedPlace, Place

_pinned_buffers: weakref.WeakValueDictionary[int, HostArray] = weakref.WeakValueDictionary()


def to_host(array: Array) -> HostArray:
    """Return an array's values as a NumPy array. One that is on the host is not copied."""
    return device_of(array).download(array)


def to_device(array: Array, device: Device) -> Array:
    """Return an array's values on `device`. One that is there is not copied."""
    holder = device_of(array)
    return array if holder is device else device.upload(holder.download(array))


class HostBuffers:
    """Memory that successive copies reuse, because allocating takes longer than copying."""

    def __init__(self) -> None:
        self._latest: list[HostArray] = []

    def start_host_copy(self, arrays: Sequence[HostArray]) -> Callable[[], list[HostArray]]:
        """Like a device's method, but it overwrites the copies that the last call made."""
        spare = defaultdict(list)
        while self._latest:
            spare[self._latest[-1].shape, self._latest[-1].dtype].append(self._latest.pop())
        copies = []
        for array in arrays:
            fitting = spare[array.shape, array.dtype]
            copies.append(fitting.pop() if fitting else np.empty(array.shape, array.dtype))
            np.copyto(copies[-1], array)
        self._latest = copies.copy()
        return lambda: copies


def start_host_copy(
    arrays: Sequence[Array], buffers: HostBuffers | None = None
) -> Callable[[], list[HostArray]]:
    """Copy arrays of any device as they are now. The result gives the copies on the host, to any thread."""
    positions: dict[Device, list[int]] = {}
    for position, array in enumerate(arrays):
        positions.setdefault(device_of(array), []).append(position)
    pending = []
    for device, own in positions.items():
        copier = buffers if buffers and device is CPU else device
        pending.append((own, copier.start_host_copy([arrays[each] for each in own])))

    @functools.cache
    def on_host() -> list[HostArray]:
        copies = {each: copy for own, fetch in pending for each, copy in zip(own, fetch(), strict=True)}
        return [copies[position] for position in range(len(copies))]

    return on_host


def pinned_copy(array: Array) -> HostArray:
    """Return a copy in pinned memory or, in a process that uses no GPU, in ordinary memory."""
    values = to_host(array)
    if cuda.gpu_in_use() is None:
        return np.array(values, order="C")
    buffer = cuda.gpu().pinned_bytes(values.nbytes)
    _pinned_buffers[id(buffer)] = buffer
    copy = buffer.view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


def place_of(array: Array) -> Place:
    """Return the memory that holds an array."""
    # NumPy gives every view the first array on that memory as its base.
    return CUDAPinnedPlace() if id(array.base) in _pinned_buffers else device_of(array).place
