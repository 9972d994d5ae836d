"""Which device holds an array, and which one gets new arrays. A GPU is never replaced by the CPU."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from trainref.device import cuda
from trainref.device.base import Array, Device
from trainref.device.cpu import CPU
from trainref.device.places import CUDAPinnedPlace, CUDAPlace, Place, as_place


class _HostOverride(threading.local):
    stays_on_host = False


_override = _HostOverride()
_default_is_gpu = False


def current_device() -> Device:
    """Return the device for new arrays."""
    return cuda.gpu() if _default_is_gpu and not _override.stays_on_host else CPU


def device_at(place: Place | str | None) -> Device:
    """Return the device that computes on `place`, starting it if need be. None is the current one."""
    if place is None:
        return current_device()
    found = as_place(place)
    if found is None:
        return cuda.gpu()
    return cuda.gpu(found.device_id) if isinstance(found, CUDAPlace) else CPU


def set_device(device: Place | str) -> Place:
    """Choose the device for new tensors, in all threads, and return its place."""
    global _default_is_gpu
    if isinstance(as_place(device), CUDAPinnedPlace):
        raise ValueError("pinned memory is no device; use 'cpu' or 'gpu', and pin_memory() on a tensor")
    chosen = device_at(device)
    _default_is_gpu = chosen is not CPU
    return chosen.place


def get_device() -> str:
    """Return the current device's name: "cpu" or "gpu:N"."""
    return current_device().name


def synchronize() -> None:
    """Wait until all work and all copies that were asked for are done."""
    if cuda.gpu_in_use() is not None:
        cuda.gpu().synchronize()


@contextmanager
def staying_on_host() -> Iterator[None]:
    """Inside, this thread's new arrays are the CPU's."""
    outer, _override.stays_on_host = _override.stays_on_host, True
    try:
        yield
    finally:
        _override.stays_on_host = outer


def is_gpu_array(value: object) -> bool:
    """Say whether `value` is CuPy's, without importing CuPy."""
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def device_of(array: Array) -> Device:
    """Return the device that holds an array. A scalar is the CPU's."""
    return CPU if type(array) is np.ndarray or not is_gpu_array(array) else cuda.gpu()


def xp(*operands: Array) -> Any:
    """Return the array module for these arrays, which are on one device, and scalars."""
    for operand in operands:
        if type(operand) is np.ndarray:
            return np
        if is_gpu_array(operand):
            return cuda.gpu().xp
    return np
