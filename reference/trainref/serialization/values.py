"""What can be saved. Anything else is refused, with its key path, before a byte is written."""

from collections import OrderedDict
from typing import Any

import numpy as np

from trainref.device import DType, is_gpu_array
from trainref.serialization.dtypes import is_storable
from trainref.tensor import Tensor

MAX_DEPTH = 100
MAX_INTEGER_BYTES = 65_536

# Exact types throughout: a subclass would come back as its base, with its own behaviour silently lost.
DICT_TYPES = frozenset({dict, OrderedDict})
SEQUENCE_TYPES = frozenset({list, tuple})
PLAIN_TYPES = frozenset({type(None), bool, int, float, str, bytes})

_SUPPORTED = (
    "tensors, arrays, NumPy scalars, None, bool, int, float, str, bytes, dict, OrderedDict, list, tuple"
)

KeyPath = tuple[str | int, ...]


def is_array(value: object) -> bool:
    """Whether `value` is a plain array, on the host or on the device."""
    return type(value) in (np.ndarray, np.memmap) or is_gpu_array(value)


def check_savable(value: Any, keys: KeyPath = ()) -> None:
    """Raise `TypeError` or `ValueError` for the first thing in `value` that would not load back."""
    kind = type(value)
    if kind in PLAIN_TYPES:
        _check_plain(value, keys)
    elif isinstance(value, Tensor):
        _check_dtype(value.array.dtype, keys)
        if not isinstance(value.name, str):
            raise TypeError(f"the name of {describe(keys)} is {type_name(value.name)}, expected str")
    elif kind in DICT_TYPES or kind in SEQUENCE_TYPES:
        _check_container(value, keys)
    elif is_array(value) or isinstance(value, np.generic):
        _check_dtype(value.dtype, keys)
    else:
        raise TypeError(f"{describe(keys)} is {type_name(value)}; what can be saved: {_SUPPORTED}")


def describe(keys: KeyPath) -> str:
    return "obj" + "".join(f"[{key!r}]" for key in keys)


def type_name(value: object) -> str:
    return f"of type {type(value).__qualname__}"


def _check_container(container: Any, keys: KeyPath) -> None:
    if len(keys) >= MAX_DEPTH:
        raise ValueError(f"{describe(keys[:5])}... holds itself, or is nested over {MAX_DEPTH} levels deep")
    if type(container) in SEQUENCE_TYPES:
        for index, item in enumerate(container):
            check_savable(item, (*keys, index))
        return
    for key, item in container.items():
        if type(key) not in (str, int):
            raise TypeError(f"{describe(keys)} has the key {key!r}, {type_name(key)}; expected str or int")
        _check_plain(key, keys)
        check_savable(item, (*keys, key))


def _check_plain(value: object, keys: KeyPath) -> None:
    if type(value) is int and value.bit_length() >= 8 * MAX_INTEGER_BYTES:
        raise ValueError(f"{describe(keys)} holds an integer of over {MAX_INTEGER_BYTES} bytes")


def _check_dtype(dtype: DType, keys: KeyPath) -> None:
    if not is_storable(dtype):
        raise TypeError(
            f"{describe(keys)} has dtype {dtype}; expected bool, an integer, float16, bfloat16, float32, "
            "float64, complex64 or complex128"
        )
