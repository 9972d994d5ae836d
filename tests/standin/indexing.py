"""Indexing as CuPy does it: index arrays wrap around, and a mask makes the host wait for its count."""

import numpy as np

from standin import copies
from standin.array import launch, ndarray, read_on_host, require_array, view_of


def _is_basic(part):
    if part is None or part is Ellipsis or type(part) in (slice, int):
        return True
    return isinstance(part, int | np.integer) and not isinstance(part, bool)


def _as_index_array(gpu, part):
    if type(part) is ndarray:
        return part
    is_empty_list = isinstance(part, list | tuple) and not np.size(part)
    return copies.asarray(gpu, part, np.int32 if is_empty_list else None)


def _axes_taken(part):
    if type(part) is ndarray and part.dtype.kind == "b":
        return part.ndim
    return 0 if part is None or part is Ellipsis else 1


def _parse(array, key):
    """Return NumPy's key, and the index arrays on the device."""
    parts = key if isinstance(key, tuple) else (key,)
    if not any(part is Ellipsis for part in parts):
        parts = (*parts, ...)  # so that one element is a 0-d view
    if all(map(_is_basic, parts)):
        return parts, []
    gpu = array._buffer.gpu
    parts = [part if _is_basic(part) else _as_index_array(gpu, part) for part in parts]
    skipped = array.ndim - sum(map(_axes_taken, parts))
    if skipped < 0:
        raise IndexError(f"too many indices for array: array is {array.ndim}-dimensional")
    axis, host_key = 0, []
    for part in parts:
        if type(part) is not ndarray:
            host_key.append(part)
        elif part.dtype.kind == "b":
            read_on_host(gpu, part)
            host_key.append(part._values)
        else:
            host_key.append(_wrapped(part, array.shape[axis]))
        axis += skipped if part is Ellipsis else _axes_taken(part)
    return tuple(host_key), [part for part in parts if type(part) is ndarray]


def _wrapped(indices, size):
    if indices.dtype.kind not in "iu":
        raise IndexError(f"arrays used as indices must be of integer or boolean type, found {indices.dtype}")
    return np.asarray(indices._values.astype(np.int64, copy=False) % max(size, 1))


def getitem(self, key):
    key, indices = _parse(self, key)
    if not indices:
        return view_of(self, self._values[key])
    return launch(self._buffer.gpu, lambda: np.array(self._values[key], order="C"), (self, *indices))


def setitem(self, key, value):
    gpu = self._buffer.gpu
    key, indices = _parse(self, key)
    if not indices:
        write = copies.assign if type(value) is ndarray else copies.fill
        write(view_of(self, self._values[key]), value)
        return
    source = copies.asarray(gpu, value, self.dtype)  # with index arrays, CuPy does upload a host value

    def scatter():
        wanted = np.broadcast_to(source._values, self._values[key].shape).copy()
        self._values[key] = wanted
        if self._values[key].tobytes() != wanted.tobytes():
            gpu.fail("an assignment gives one element different values; on a GPU any of them may win")

    launch(gpu, scatter, (source, *indices), self)


def take(a, indices, axis=None):
    gpu = require_array(a)._buffer.gpu
    indices = _as_index_array(gpu, indices)
    size = a.size if axis is None else a.shape[axis]
    return launch(gpu, lambda: a._values.take(_wrapped(indices, size), axis), (a, indices))


def add_at(a, indices, b=None):
    gpu = require_array(a)._buffer.gpu
    if a.dtype.kind == "f":
        gpu.fail("add.at on floats uses atomic additions, whose order and so whose sum vary from run to run")
    if a.dtype.kind not in "iu" or a.itemsize < 4:
        raise TypeError(f"cupy.add.at does not support {a.dtype}")
    key, arrays = _parse(a, indices)
    source = copies.asarray(gpu, b, a.dtype)
    launch(gpu, lambda: np.add.at(a._values, key, source._values), (source, *arrays), a)


def nonzero(a):
    gpu = require_array(a)._buffer.gpu
    read_on_host(gpu, a)
    found = launch(gpu, lambda: np.transpose(np.nonzero(a._values)), (a,))
    return tuple(found[:, axis] for axis in range(a.ndim))
