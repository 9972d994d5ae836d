"""The loops of cpu_kernels.cpp, which were compiled at installation if there was a compiler."""

import ctypes
import functools
from pathlib import Path


@functools.cache
def library() -> ctypes.PyDLL | None:
    try:
        loaded = ctypes.PyDLL(str(Path(__file__).with_name("libcpu_kernels.so")))
    except OSError:
        return None
    for function in (loaded.adam, loaded.subtract_row_maxima, loaded.finish_cross_entropy_gradient):
        function.argtypes, function.restype = (ctypes.py_object,), ctypes.c_bool
    return loaded
