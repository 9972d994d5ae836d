"""The interface between the runtime and its array libraries, NumPy and CuPy.

All array work above it goes through `xp(array)`, or through the `Device` that holds the array. Only the names
in `__all__` are public.
"""

from trainref.device.base import Array as Array
from trainref.device.base import Device as Device
from trainref.device.cpu import CPU as CPU
from trainref.device.cuda import DeviceUnavailable
from trainref.device.cuda import import_cupy as import_cupy
from trainref.device.current import current_device as current_device
from trainref.device.current import device_at as device_at
from trainref.device.current import device_of as device_of
from trainref.device.current import get_device, set_device, synchronize
from trainref.device.current import is_gpu_array as is_gpu_array
from trainref.device.current import xp as xp
from trainref.device.dtypes import DType as DType
from trainref.device.dtypes import DTypeLike as DTypeLike
from trainref.device.dtypes import as_dtype as as_dtype
from trainref.device.dtypes import is_floating as is_floating
from trainref.device.dtypes import is_half as is_half
from trainref.device.places import CPUPlace as CPUPlace
from trainref.device.places import CUDAPinnedPlace as CUDAPinnedPlace
from trainref.device.places import CUDAPlace as CUDAPlace
from trainref.device.places import Place as Place
from trainref.device.transfer import to_device as to_device
from trainref.device.transfer import to_host as to_host

__all__ = ["DeviceUnavailable", "get_device", "set_device", "synchronize"]
