"""Copies to, from and within the device.

As in CuPy, `get` waits for its stream unless `blocking=False`, `asarray` waits only with `blocking=True`, and
`set` never waits.
"""

import numpy as np

from standin.array import allocate, launch, ndarray, require_array, view_of
from standin.host_memory import bytes_of, pinned_block
from standin.streams import timeline_of


def _check_host_array(array, host):
    if not isinstance(host, np.ndarray):
        raise TypeError(f"Only a numpy.ndarray can be copied to or from a cupy.ndarray, found {type(host)}")
    if host.dtype != array.dtype:
        raise TypeError(f"the host array is {host.dtype}, and the device array {array.dtype}")
    if host.shape != array.shape:
        raise ValueError(f"Shape mismatch: {host.shape} on the host, and {array.shape} on the device")


def _dense_order(values):
    return "C" if values.flags.c_contiguous else "F" if values.flags.f_contiguous else None


def get(self, stream=None, order="C", out=None, blocking=True):
    gpu = self._buffer.gpu
    with gpu.enter():
        if out is None:
            if order == "A":
                order = "F" if self.flags.f_contiguous else "C"
            out = np.empty(self.shape, self.dtype, order)
            if not self.size:
                return out
        _check_host_array(self, out)
        if _dense_order(out) is None:
            raise RuntimeError("`out` cannot be specified when copying to non-contiguous ndarray")
        timeline = gpu.queue((self,), (), timeline_of(gpu, stream))
        block = pinned_block(gpu, out)
        gpu.count_copy("d2h", self.nbytes, block is not None, timeline)
        if blocking and block is None:
            out[...] = self._values
        elif self.size:
            gpu.in_flight.write(timeline, block, out, bytes_of(self._values.copy(_dense_order(out))))
        if blocking:
            gpu.wait(timeline.clock())
        elif block is None:
            gpu.count_sync()  # CUDA may block on pageable memory, and does not promise to
        return out


def _upload(array, host, timeline, keep_alive):
    """Copy a host array that has the layout of `array`."""
    gpu = array._buffer.gpu
    gpu.queue((), (array,), timeline)
    block = pinned_block(gpu, host) if host.size else None
    gpu.count_copy("h2d", host.nbytes, block is not None, timeline)
    # Pageable memory is staged before the call returns, so the host may change it at once.
    arriving = bytes_of(host) if block is None else gpu.in_flight.read(timeline, block, host, keep_alive)
    bytes_of(array._values)[:] = arriving


def set_(self, arr, stream=None):
    _check_host_array(self, arr)
    order = _dense_order(self._values)
    if order is None:
        raise RuntimeError("Cannot set to non-contiguous array")
    if arr.ndim == 0:
        arr = arr.reshape(1)
    gpu = self._buffer.gpu
    with gpu.enter():
        _upload(self, np.asarray(arr, order=order), timeline_of(gpu, stream), keep_alive=False)


def array(gpu, obj, dtype=None, copy=True, order="K", *, blocking=False):
    gpu.enter()
    if type(obj) is ndarray:
        result = astype(obj, obj.dtype if dtype is None else dtype, order or "K", copy=bool(copy))
        if copy is False and result is not obj:
            raise ValueError("Unable to avoid copy while creating an array as requested.")
        return result
    with np.errstate(all="ignore"):
        host = np.asarray(obj, dtype)
    if order not in ("C", "F"):
        order = "F" if isinstance(obj, np.ndarray) and obj.flags.fnc else "C"
    host = np.asarray(host, host.dtype.newbyteorder("=") if not host.dtype.isnative else None, order)
    if host.ndim == 0:
        return launch(gpu, lambda: _as_filled(host), ())  # the value travels as a kernel's argument
    with gpu.lock:
        result = allocate(gpu, np.empty_like(host))
        _upload(result, host, gpu.current.timeline, keep_alive=True)
        if blocking:
            gpu.wait(gpu.current.timeline.clock())
        return result


def asarray(gpu, a, dtype=None, order=None, *, blocking=False):
    if type(a) is ndarray and dtype is None and order is None:
        gpu.enter()  # CuPy asks for the current device even here
        return a
    return array(gpu, a, dtype, None, order, blocking=blocking)


def asnumpy(a, stream=None, order="C", out=None, *, blocking=True):
    if type(a) is ndarray:
        return get(a, stream, order, out, blocking)
    if out is None:
        return np.asarray(a, order=order)
    out[...] = a
    return out


def astype(self, dtype, order="K", *, copy=True):
    gpu, values = self._buffer.gpu, self._values
    is_same_type = np.dtype(dtype) == values.dtype
    if is_same_type and not copy and np.asarray(values, order=order) is values:
        return self
    result = launch(gpu, lambda: values.astype(dtype, order), (self,), order="K")
    if is_same_type:
        gpu.count_copy("d2d", values.nbytes, False, gpu.current.timeline)
    return result


def copy(self, order="C"):
    self._buffer.gpu.enter()
    return astype(self, self.dtype, order)


def ascontiguousarray(a, dtype=None):
    result = astype(require_array(a), a.dtype if dtype is None else dtype, "C", copy=False)
    return result if result.ndim else view_of(result, result._values.reshape(1))


def _as_filled(value):
    """CuPy fills contiguous memory with any zero by a memset, so -0.0 loses its sign."""
    return np.zeros_like(value) if value == 0 else value.copy()


def fill(self, value):
    if np.ndim(value._values if type(value) is ndarray else value):
        raise ValueError(f"non-scalar {type(value).__module__}.ndarray cannot be used for fill")
    if type(value) is ndarray:
        assign(self, value)
        return
    convert = _as_filled if self._values.flags.c_contiguous else np.asarray
    launch(
        self._buffer.gpu, lambda: np.copyto(self._values, convert(np.asarray(value, self.dtype))), (), self
    )


def assign(target, source):
    """Broadcast and cast one device array into another."""
    gpu, old, new = target._buffer.gpu, target._values, source._values
    is_alike = old.dtype == new.dtype and old.shape == new.shape
    is_memcpy = is_alike and old.flags.c_contiguous and new.flags.c_contiguous
    if is_memcpy and may_share_memory(target, source) and old.ctypes.data != new.ctypes.data:
        gpu.fail("the source and the target of a device-to-device copy overlap")
    if new.ndim > old.ndim:
        raise ValueError(f"could not broadcast input array from shape {new.shape} into shape {old.shape}")
    launch(gpu, lambda: np.copyto(old, new, "unsafe"), (source,), target)
    if is_alike:
        gpu.count_copy("d2d", old.nbytes, False, gpu.current.timeline)


def copyto(dst, src, casting="same_kind"):
    require_array(dst)
    if type(src) is ndarray:
        if not np.can_cast(src.dtype, dst.dtype, casting):
            raise TypeError(f"Cannot cast {src.dtype} to {dst.dtype} in {casting} casting mode")
        extra = tuple(range(src.ndim - dst.ndim))
        assign(dst, view_of(src, src._values.squeeze(extra)) if extra else src)
    elif np.isscalar(src):
        launch(dst._buffer.gpu, lambda: np.copyto(dst._values, src, casting), (), dst)
    else:
        raise ValueError(f"non-scalar {type(src)} cannot be used for copyto")


def may_share_memory(a, b):
    require_array(a), require_array(b)
    return a._buffer is b._buffer and np.may_share_memory(a._values, b._values)
