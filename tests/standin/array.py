"""The device array: a NumPy array that the host cannot reach, in a buffer. `methods` adds its operations."""

from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from standin import real
from standin.ordering import Buffer


class Flags(NamedTuple):
    c_contiguous: bool
    f_contiguous: bool
    owndata: bool


class MemoryPointer:
    __slots__ = ("_array",)

    def __init__(self, array):
        self._array = array

    @property
    def ptr(self):
        buffer = self._array._buffer
        if not buffer.nbytes:
            return 0
        if not buffer.is_exposed and not buffer.gpu.is_forked():
            with buffer.gpu.lock:
                buffer.gpu.addresses.add(buffer)
                buffer.is_exposed = True
        return self._array._values.ctypes.data


class ndarray:  # noqa: N801 - CuPy's name
    __slots__ = ("__weakref__", "_buffer", "_span", "_values", "base")
    __array_priority__ = 100
    __hash__ = None

    def __init__(self, *args, **kwargs):
        raise NotImplementedError("the stand-in does not implement cupy.ndarray(...); use cupy.empty")

    def __getattr__(self, name):
        raise real.missing(real.cupy.ndarray, "cupy.ndarray", name)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __len__(self):
        return len(self._values)

    shape = property(lambda self: self._values.shape)
    dtype = property(lambda self: self._values.dtype)
    ndim = property(lambda self: self._values.ndim)
    size = property(lambda self: self._values.size)
    itemsize = property(lambda self: self._values.itemsize)
    nbytes = property(lambda self: self._values.nbytes)
    strides = property(lambda self: self._values.strides)
    data = property(MemoryPointer)

    @property
    def flags(self):
        return Flags(self._values.flags.c_contiguous, self._values.flags.f_contiguous, self.base is None)

    @property
    def device(self):
        return self._buffer.gpu.cupy.cuda.Device(0)

    @property
    def __cuda_array_interface__(self):
        stream = self._buffer.gpu.cupy.cuda.get_current_stream()
        return {
            "shape": self.shape,
            "typestr": self.dtype.str,
            "descr": self.dtype.descr,
            "stream": stream.ptr or 1,  # the protocol's number for the null stream
            "version": 3,
            "strides": None if self.flags.c_contiguous else self.strides,
            "data": (self.data.ptr if self.size else 0, False),
        }

    def _find_span(self):
        """Return the range of the buffer's bytes from this view's first element to its last."""
        low, high = byte_bounds(self._values)
        address = self._buffer.address
        self._span = (low - address, high - address) if self._values.size else (0, 0)
        return self._span


def allocate(gpu, values):
    """Return a device array that takes over `values`, a dense NumPy array that nothing else refers to."""
    dtype = values.dtype
    if not (dtype.kind in "biufc" or dtype.name == "bfloat16") or dtype.char in "gG" or not dtype.isnative:
        raise ValueError(f"Unsupported dtype {dtype}")
    array = object.__new__(ndarray)
    array._buffer = Buffer(gpu, gpu.current.timeline, values)
    array._values = values
    array._span = (0, values.nbytes)
    array.base = None
    return array


def view_of(parent, values):
    array = object.__new__(ndarray)
    array._buffer = parent._buffer
    array._values = values
    array._span = None
    array.base = parent if parent.base is None else parent.base
    return array


def require_array(value):
    if type(value) is not ndarray:
        raise TypeError(f"Unsupported type {type(value)}: expected a cupy.ndarray")
    return value


def launch(gpu, function, reads, out=None, order="C"):
    """Run `function()` as one kernel. Returns `out`, or else its result as a new array.

    CuPy's results are in C order, whatever the inputs' order. A GPU gives no floating-point warnings.
    """
    with gpu.enter(), np.errstate(all="ignore"):
        result = function()
        if out is None:
            out = allocate(gpu, np.asarray(result, order=order))
        gpu.queue(reads, (out,))
        gpu.launches += 1
        return out


def read_on_host(gpu, array):
    """Wait for the current stream, as an operation does whose result's shape depends on `array`."""
    with gpu.enter():
        gpu.wait(gpu.queue((array,)).clock())
