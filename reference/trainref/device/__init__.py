"""The seam between the runtime and its array library: all array work above it goes through `xp()`."""

from trainref.device.current import (
    Array,
    CPUPlace,
    CUDAPlace,
    Place,
    check_place,
    get_device,
    set_device,
    to_device,
    to_host,
    xp,
)
from trainref.device.dtypes import DType, DTypeLike, as_dtype, is_floating, is_half

__all__ = [
    "Array",
    "CPUPlace",
    "CUDAPlace",
    "DType",
    "DTypeLike",
    "Place",
    "as_dtype",
    "check_place",
    "get_device",
    "is_floating",
    "is_half",
    "set_device",
    "to_device",
    "to_host",
    "xp",
]
