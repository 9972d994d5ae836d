"""The loops of cpu_kernels.cpp, which were compiled at installation if there was a compiler."""

import ctypes
import functools
from pathlib import Path

_LOOPS = (
    *("adam", "adam_float16", "adam_bfloat16", "sgd_float16", "sgd_bfloat16"),
    *("subtract_row_maxima", "finish_cross_entropy_gradient"),
)


@functools.cache
def library() -> ctypes.PyDLL | None:
    try:
        loaded = ctypes.PyDLL(str(Path(__file__).with_name("libcpu_kernels.so")))
        functions = [getattr(loaded, name) for name in _LOOPS]
    except (OSError, AttributeError):  # an editable install may have one from an older source
        return None
    for function in functions:
        function.argtypes, function.restype = (ctypes.py_object,), ctypes.c_bool
    return loaded
