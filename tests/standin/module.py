"""Putting the parts together under CuPy's names."""

from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType

import numpy as np

from standin import compute, copies, errors, host_memory, indexing, raw, real, streams
from standin.array import ndarray
from standin.gpu import Gpu
from standin.methods import add_methods

# Names that CuPy takes from NumPy as they are.
_SHARED = """
    bool_ complex64 complex128 dtype float16 float32 float64 inf int8 int16 int32 int64 nan newaxis pi
    uint8 uint16 uint32 uint64
"""

add_methods()

# These find their GPU through their arguments.
_FUNCTIONS = {
    "argsort": compute.argsort,
    "ascontiguousarray": copies.ascontiguousarray,
    "asnumpy": copies.asnumpy,
    "broadcast_to": compute.broadcast_to,
    "clip": compute.clip,
    "copyto": copies.copyto,
    "empty_like": compute.empty_like,
    "expand_dims": compute.expand_dims,
    "full_like": compute.full_like,
    "matmul": compute.matmul,
    "may_share_memory": copies.may_share_memory,
    "nonzero": indexing.nonzero,
    "ones_like": compute.ones_like,
    "searchsorted": compute.searchsorted,
    "sort": compute.sort,
    "take": indexing.take,
    "where": compute.where,
    "zeros_like": compute.zeros_like,
    **{
        name: compute.forward(getattr(real.cupy, name), options, getattr(np, name))
        for name, options in compute.REDUCTIONS.items()
    },
    **{
        name: compute.forward(getattr(real.cupy, name), "k", compute.widened(getattr(np, name)))
        for name in ("tril", "triu")
    },
}


def _namespace(original, label, /, **members):
    """Return a module with these members, each of which `original` must have too."""
    module = ModuleType(label)
    for name, member in members.items():
        if not hasattr(original, name):
            raise real.missing(original, label, name)
        setattr(module, name, member)

    def refuse(name):
        raise real.missing(original, label, name)

    module.__getattr__ = refuse
    module.__spec__ = ModuleSpec(label, None)
    return module


def _bound(gpu, base):
    return type(base.__name__, (base,), {"_gpu": gpu, "__slots__": ()})


def _cuda(gpu):
    original = real.cupy.cuda
    stream = _bound(gpu, streams.Stream)
    stream.null = stream(null=True)
    return _namespace(
        original,
        "cupy.cuda",
        Device=_bound(gpu, streams.Device),
        Event=_bound(gpu, streams.Event),
        PinnedMemoryPointer=host_memory.PinnedMemoryPointer,
        Stream=stream,
        alloc_pinned_memory=partial(host_memory.alloc_pinned_memory, gpu),
        get_current_stream=partial(streams.get_current_stream, gpu),
        get_elapsed_time=partial(streams.get_elapsed_time, gpu),
        memory=_namespace(original.memory, "cupy.cuda.memory", OutOfMemoryError=errors.OutOfMemoryError),
        runtime=_namespace(
            original.runtime,
            "cupy.cuda.runtime",
            CUDARuntimeError=errors.CUDARuntimeError,
            deviceSynchronize=partial(streams.device_synchronize, gpu),
            getDevice=partial(streams.get_device, gpu),
            getDeviceCount=partial(streams.get_device_count, gpu),
            setDevice=partial(streams.set_device, gpu),
        ),
    )


def new_cupy(reverse_threads=False):
    """Return a stand-in with a GPU of its own. `reverse_threads` runs kernels' threads last to first."""
    gpu = Gpu(reverse_threads)
    makers = (compute.arange, compute.concatenate, compute.empty, compute.full, compute.ones, compute.stack)
    cupy = _namespace(
        real.cupy,
        "cupy",
        __version__=real.cupy.__version__,
        RawModule=_bound(gpu, raw.RawModule),
        cuda=_cuda(gpu),
        ndarray=ndarray,
        **_FUNCTIONS,
        **{
            each.__name__: partial(each, gpu)
            for each in (*makers, compute.zeros, copies.array, copies.asarray)
        },
        **{name: compute.ufunc(gpu, name) for name in compute.UFUNCS.split()},
        **{name: getattr(real.cupy, name) for name in _SHARED.split()},
    )
    cupy.add.at = indexing.add_at
    cupy._gpu = gpu
    gpu.cupy = cupy
    return cupy
