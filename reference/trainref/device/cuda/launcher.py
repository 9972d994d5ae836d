"""Compiles the .cu files and launches their kernels.

CuPy passes a kernel whatever it is given, and a wrong argument corrupts memory silently. So every argument is
checked against the kernel's source first. A launch goes to the current stream, and the host does not wait.
"""

import functools
import math
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainref.device.cuda.signatures import Argument, Signature, Table, read_signatures

# A fused multiply-add rounds once where NumPy rounds twice.
OPTIONS = ("--std=c++17", "--fmad=false")

_MAX_BLOCKS = 2**31 - 1
_MAX_THREADS = 1024
# CuPy's cache is keyed by the text that it is given, so it would miss a change to a header.
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)

# Checks one argument, and returns it in the form that is passed on.
Check = Callable[[Any], Any]


def read_sources() -> dict[str, str]:
    """Return the text of each .cu file, by its name, with the headers that it includes in place."""
    folder = Path(__file__).parent
    return {
        path.name: _INCLUDE.sub(lambda line: (folder / line[1]).read_text("utf-8"), path.read_text("utf-8"))
        for path in sorted(folder.glob("*.cu"))
    }


class Kernel:
    """One entry point. Its file is compiled when it is first launched."""

    def __init__(self, cupy: Any, name: str, signature: Signature, module: Callable[[], Any]) -> None:
        self._name = name
        self._threads = signature.threads
        self._module = module
        self._function: Any = None
        self._checks = [_argument_check(cupy, name, parameter) for parameter in signature.parameters]
        # How many entries its table takes, if it has one.
        self.capacity = min((p.capacity for p in signature.parameters if isinstance(p, Table)), default=0)

    def compile(self) -> None:
        if self._function is None:
            self._function = self._module().get_function(self._name)

    def __call__(self, blocks: int, threads: int, *arguments: Any) -> None:
        """Launch it, unless there are no blocks. A table is a sequence of tuples, in its struct's order."""
        if len(arguments) != len(self._checks):
            raise TypeError(f"{self._name} takes {len(self._checks)} arguments, but got {len(arguments)}")
        if not (0 <= blocks <= _MAX_BLOCKS and 1 <= threads <= _MAX_THREADS):
            raise ValueError(f"{self._name} cannot run as {blocks} blocks of {threads} threads")
        if self._threads not in (None, threads):
            raise ValueError(f"{self._name} needs blocks of {self._threads} threads, but got {threads}")
        checked = tuple([check(argument) for check, argument in zip(self._checks, arguments, strict=True)])
        if blocks:
            self.compile()
            self._function((blocks,), (threads,), checked)


class Launcher:
    """The kernels of every .cu file, or of other `sources`, by name."""

    def __init__(self, cupy: Any, sources: Mapping[str, str] | None = None) -> None:
        self._kernels: dict[str, Kernel] = {}
        for source in (read_sources() if sources is None else sources).values():
            module = functools.cache(functools.partial(cupy.RawModule, code=source, options=OPTIONS))
            for name, signature in read_signatures(source).items():
                self._kernels[name] = Kernel(cupy, name, signature, module)

    def __getitem__(self, name: str) -> Kernel:
        return self._kernels[name]


def _argument_check(cupy: Any, kernel: str, parameter: Argument | Table) -> Check:
    where = f"{kernel}: {parameter.name}"
    if isinstance(parameter, Table):
        return _table_check(cupy, where, parameter)
    if parameter.kind == "device":
        return _device_check(cupy, where, parameter)
    if parameter.kind == "pinned":
        return _pinned_check(cupy, where, parameter)
    # CuPy passes a NumPy scalar at its own width, but any Python number in 64 bits.
    return _number_check(where, parameter, parameter.dtype.type)


def _number_check(where: str, value: Argument, convert: Callable[[Any], Any]) -> Check:
    # No array is among the types: converting one that is on the device would make the host wait.
    types: tuple[type, ...] = (int, np.integer)
    low: float
    high: float
    if value.dtype.kind == "f":
        types = (float, np.floating, *types)
        high = float(np.finfo(value.dtype).max)
        low = -high
    else:
        low, high = np.iinfo(value.dtype).min, np.iinfo(value.dtype).max
    usual_type: Any = types[0]

    def check(number: Any) -> Any:
        if type(number) is usual_type and low <= number <= high:
            return convert(number)
        if not isinstance(number, types):
            raise TypeError(f"{where} must be a number of type {value.dtype}, but is {_described(number)}")
        if isinstance(number, np.generic):
            number = number.item()
        if not low <= number <= high and (isinstance(number, int) or math.isfinite(number)):
            raise OverflowError(f"{where} is {number}, which does not fit in {value.dtype}")
        return convert(number)

    return check


def _device_check(cupy: Any, where: str, value: Argument, as_address: bool = False) -> Check:
    ndarray, dtype = cupy.ndarray, value.dtype

    def check(array: Any) -> Any:
        if not isinstance(array, ndarray) or array.dtype != dtype:
            raise TypeError(f"{where} must be a {dtype} array on the GPU, but is {_described(array)}")
        if not array.flags.c_contiguous:
            raise ValueError(f"{where} must be contiguous, but has strides {array.strides}")
        return array.data.ptr if as_address else array

    return check


def _pinned_check(cupy: Any, where: str, value: Argument) -> Check:
    def check(array: Any) -> Any:
        if not isinstance(array, np.ndarray) or array.dtype != value.dtype:
            raise TypeError(f"{where} must be a {value.dtype} array on the host, but is {_described(array)}")
        if not array.flags.c_contiguous:
            raise ValueError(f"{where} must be contiguous, but has strides {array.strides}")
        owner: Any = array
        while isinstance(owner, np.ndarray | memoryview):
            owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
        if not isinstance(owner, cupy.cuda.PinnedMemoryPointer):
            raise ValueError(f"{where} must be in pinned memory, as the GPU cannot reach other host memory")
        return np.uint64(array.ctypes.data)

    return check


def _table_check(cupy: Any, where: str, table: Table) -> Check:
    checks = [
        _number_check(f"{where}.{field.name}", field, float if field.dtype.kind == "f" else int)
        if field.kind == "number"
        else _device_check(cupy, f"{where}.{field.name}", field, as_address=True)
        for field in table.fields
    ]
    # The native layout is C's, on the host and on the GPU. A last, empty field pads the struct's end.
    codes = [field.dtype.char if field.kind == "number" else "P" for field in table.fields]
    layout = struct.Struct(f"@{''.join(codes)}0{max(codes, key=struct.calcsize)}")
    header = struct.Struct("@q")
    size = header.size + table.capacity * layout.size
    size += -size % header.size
    whole = np.dtype((np.void, size))

    def check(entries: Sequence[Sequence[Any]]) -> Any:
        if not 1 <= len(entries) <= table.capacity:
            raise ValueError(f"{where} takes 1 to {table.capacity} entries, but got {len(entries)}")
        packed = [header.pack(len(entries))]
        for entry in entries:
            if len(entry) != len(checks):
                raise TypeError(f"{where} takes entries of {len(checks)} fields, but got {len(entry)}")
            packed.append(layout.pack(*[field(item) for field, item in zip(checks, entry, strict=True)]))
        # CuPy passes a NumPy array of one element by value, and the driver copies it during the launch.
        return np.frombuffer(b"".join(packed).ljust(size, b"\0"), whole)

    return check


def _described(argument: object) -> str:
    kind = f"{type(argument).__module__}.{type(argument).__name__}".removeprefix("builtins.")
    return f"{kind} of {argument.dtype}" if hasattr(argument, "dtype") else kind
