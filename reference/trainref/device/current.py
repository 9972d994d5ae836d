"""The device that holds the arrays. Only the CPU is served; a GPU is refused, never replaced by the CPU."""

import re
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

# An array of the current array module. NumPy and CuPy share no static type.
Array: TypeAlias = Any


@dataclass(frozen=True)
class CPUPlace:
    """Host memory."""


@dataclass(frozen=True)
class CUDAPlace:
    """The memory of one GPU."""

    device_id: int = 0


Place: TypeAlias = CPUPlace | CUDAPlace


def xp() -> Any:
    """Return the current array module."""
    return np


def to_host(array: Array) -> NDArray[Any]:
    """Return a device array as a NumPy array. On the CPU this makes no copy."""
    return np.asarray(array)


def to_device(host: NDArray[Any]) -> Array:
    """Return a NumPy array as a device array. On the CPU this makes no copy."""
    return np.asarray(host)


def check_place(place: Place | str | None) -> None:
    """Raise unless arrays can be kept at `place`. None stands for the current device."""
    if place is None or isinstance(place, CPUPlace) or place == "cpu":
        return
    if isinstance(place, CUDAPlace) or (isinstance(place, str) and re.fullmatch(r"(gpu|cuda)(:\d+)?", place)):
        raise RuntimeError(f"cannot use {place!r}: this version of trainref runs on the CPU only; use 'cpu'")
    raise ValueError(f"unknown device {place!r}; expected 'cpu', 'gpu', 'gpu:N' or a place")


def set_device(device: Place | str) -> Place:
    """Choose the device for new tensors, and return its place."""
    check_place(device)
    return CPUPlace()


def get_device() -> str:
    """Return the current device's name."""
    return "cpu"
