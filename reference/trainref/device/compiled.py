"""The CPU kernels that were compiled at installation, if there was a compiler."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from pathlib import Path

from trainref.device.base import AdamUpdate

# AdamTensor in adam.cu, by NumPy's letter for its element type.
_ADAM_TENSOR = {letter: struct.Struct(f"@4P2q8{letter}") for letter in "fd"}


@functools.cache
def library() -> ctypes.CDLL | None:
    try:
        loaded = ctypes.CDLL(str(Path(__file__).with_name("libcpu_kernels.so")))
    except OSError:
        return None
    for function in (loaded.adam_float, loaded.adam_double):
        function.argtypes, function.restype = (ctypes.c_char_p, ctypes.c_longlong), None
    return loaded


def adam(updates: Sequence[AdamUpdate]) -> list[AdamUpdate]:
    """Take the steps that the compiled loop can, and return the others."""
    loaded = library()
    assert loaded is not None
    tables: dict[str, list[bytes]] = {"f": [], "d": []}
    others = []
    for update in updates:
        weight, gradient, moment1, moment2, beta1, beta2, *scalars = update
        if weight.dtype.char not in tables or not _are_alike(update):
            others.append(update)
            continue
        addresses = weight.ctypes.data, gradient.ctypes.data, moment1.ctypes.data, moment2.ctypes.data
        entry = _ADAM_TENSOR[weight.dtype.char].pack(
            *addresses, weight.size, 0, beta1, 1 - beta1, beta2, 1 - beta2, *scalars
        )
        tables[weight.dtype.char].append(entry)
    for function, table in ((loaded.adam_float, tables["f"]), (loaded.adam_double, tables["d"])):
        if table:
            function(b"".join(table), len(table))
    return others


def _are_alike(update: AdamUpdate) -> bool:
    """The loop trusts its addresses, where NumPy would raise."""
    weight = update.weight
    for array in update[:4]:
        if array.dtype != weight.dtype or array.size != weight.size or not array.flags.carray:
            return False
    return True
