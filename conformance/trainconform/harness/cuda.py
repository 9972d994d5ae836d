"""Whether this process has started CUDA, after which no fork of it can use a GPU."""

import ctypes
import os

_NOT_INITIALIZED = 3


def has_started() -> bool:
    """Asks the driver only if it is loaded already, and never initializes it."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD | os.RTLD_LAZY)
        count_devices = driver.cuDeviceGetCount
    except (OSError, AttributeError):
        return False
    # Unlike the runtime's cudaGetDeviceCount, the driver's calls refuse to work before cuInit.
    return bool(count_devices(ctypes.byref(ctypes.c_int())) != _NOT_INITIALIZED)
