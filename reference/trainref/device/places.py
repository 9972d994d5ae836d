"""The names of the memories that can hold a tensor."""

import re
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class CPUPlace:
    """Host memory."""


@dataclass(frozen=True)
class CUDAPinnedPlace:
    """Host memory that a GPU can fill while the host goes on. The CPU computes on it."""


@dataclass(frozen=True)
class CUDAPlace:
    """The memory of one GPU."""

    device_id: int = 0

    def __post_init__(self) -> None:
        if type(self.device_id) is not int or self.device_id < 0:
            raise ValueError(f"a GPU's number is an int of 0 or more, found {self.device_id!r}")


Place: TypeAlias = CPUPlace | CUDAPinnedPlace | CUDAPlace


def as_place(place: Place | str) -> Place | None:
    """Return the place that a name stands for, or None for a bare "gpu" or "cuda"."""
    if isinstance(place, Place):
        return place
    name = place.lower() if isinstance(place, str) else ""
    if name == "cpu":
        return CPUPlace()
    if name == "gpu_pinned":
        return CUDAPinnedPlace()
    if gpu := re.fullmatch(r"(?:gpu|cuda)(?::([0-9]+))?", name):
        return None if gpu[1] is None else CUDAPlace(int(gpu[1]))
    raise ValueError(f"unknown device {place!r}; expected 'cpu', 'gpu', 'gpu:N' or a place")
