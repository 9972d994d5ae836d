"""Writes a state as pickle opcodes that `paddle.load` understands, without copying its arrays.

These encodings are part of the file format:

- an array is `numpy.ndarray(shape, dtype, bytearray)`, which NumPy 1 and 2 both accept;
- a tensor is `tuple((name, array))`, as in Paddle, while a user's own tuple is a tuple opcode;
- bfloat16 is uint16, as in Paddle, followed by a note that is pushed and popped, which only trainref reads.
"""

import pickle
import struct
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import numpy as np

from trainref.device import DType
from trainref.serialization.dtypes import bfloat16
from trainref.serialization.streams import HashingWriter
from trainref.tensor import Tensor

BFLOAT16_NOTE = "trainref:bfloat16"

_WITH_BYTE = struct.Struct("<cB").pack
_WITH_INT32 = struct.Struct("<ci").pack
_WITH_UINT32 = struct.Struct("<cI").pack
_WITH_UINT64 = struct.Struct("<cQ").pack
_WITH_DOUBLE = struct.Struct(">cd").pack


def note(text: str) -> bytes:
    """A string that is pushed and popped: any unpickler steps over it."""
    return _string(text) + pickle.POP


def write_pickled(obj: object, out: HashingWriter) -> None:
    """Write the opcodes that build `obj`, which has passed `check_savable`, and the closing STOP."""
    _Pickler(out).value(obj)
    out.write(pickle.STOP)


class _Pickler:
    def __init__(self, out: HashingWriter) -> None:
        self._out = out
        self._write = out.write
        self._memo: dict[object, bytes] = {}  # for what is already in the file, the opcode that recalls it

    def value(self, value: Any) -> None:
        kind = type(value)
        if kind is str:
            self._write(_string(value))
        elif kind is int:
            self._write(_integer(value))
        elif isinstance(value, Tensor):
            self._tensor(value)
        elif kind is float:
            self._write(_WITH_DOUBLE(pickle.BINFLOAT, value))
        elif kind is bool:
            self._write(pickle.NEWTRUE if value else pickle.NEWFALSE)
        elif value is None:
            self._write(pickle.NONE)
        elif kind is bytes:
            self._bytes(value)
        elif kind is list:
            self._items(pickle.EMPTY_LIST, value, pickle.APPENDS)
        elif kind is tuple:
            self._items(b"", value, pickle.TUPLE)
        elif kind is dict or kind is OrderedDict:
            self._dict(value)
        elif isinstance(value, np.generic):
            self._scalar(value)
        else:
            self._array(value)

    def _items(self, opening: bytes, items: Iterable[object], closing: bytes) -> None:
        self._write(opening + pickle.MARK)
        for item in items:
            self.value(item)
        self._write(closing)

    def _dict(self, mapping: dict[object, object]) -> None:
        opening = pickle.EMPTY_DICT
        if type(mapping) is OrderedDict:
            opening = self._global("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
        self._items(opening, (part for pair in mapping.items() for part in pair), pickle.SETITEMS)

    def _bytes(self, data: bytes) -> None:
        self._write(_WITH_UINT64(pickle.BINBYTES8, len(data)))
        self._write(data)

    def _tensor(self, tensor: Tensor) -> None:
        self._write(self._global("builtins", "tuple") + _string(tensor.name))
        self._array(tensor.array)
        self._write(pickle.TUPLE2 + pickle.TUPLE1 + pickle.REDUCE)

    def _array(self, array: Any) -> None:
        if opcode := self._memo.get(id(array)):
            self._write(opcode)
            return
        function = self._global("numpy", "ndarray")
        shape = self._shape(array.shape)
        dtype = self._dtype(array.dtype)
        self._write(function + shape + dtype + _WITH_UINT64(pickle.BYTEARRAY8, array.nbytes))
        self._out.write_array(array)
        self._write(pickle.TUPLE3 + pickle.REDUCE + self._memoize(id(array)))

    def _scalar(self, scalar: np.generic) -> None:
        self._write(self._global("numpy.core.multiarray", "scalar") + self._dtype(scalar.dtype))
        self._bytes(np.asarray(scalar).tobytes())
        self._write(pickle.TUPLE2 + pickle.REDUCE)

    def _shape(self, shape: tuple[int, ...]) -> bytes:
        if opcode := self._memo.get(shape):
            return opcode
        return pickle.MARK + b"".join(map(_integer, shape)) + pickle.TUPLE + self._memoize(shape)

    def _dtype(self, dtype: DType) -> bytes:
        key = ("dtype", dtype)
        if opcode := self._memo.get(key):
            return opcode
        is_bfloat16 = dtype.kind == "V" and dtype == bfloat16()
        code = np.dtype(np.uint16).str if is_bfloat16 else dtype.str
        call = self._global("numpy", "dtype") + _string(code) + pickle.TUPLE1 + pickle.REDUCE
        return call + (note(BFLOAT16_NOTE) if is_bfloat16 else b"") + self._memoize(key)

    def _global(self, module: str, name: str) -> bytes:
        if opcode := self._memo.get(name):
            return opcode
        return _string(module) + _string(name) + pickle.STACK_GLOBAL + self._memoize(name)

    def _memoize(self, key: object) -> bytes:
        """The opcode that stores the value just built. These must be written in the order they are made."""
        index = len(self._memo)
        self._memo[key] = _WITH_UINT32(pickle.LONG_BINGET, index)
        return pickle.MEMOIZE


def _string(text: str) -> bytes:
    data = text.encode("utf-8", "surrogatepass")
    if len(data) < 256:
        return _WITH_BYTE(pickle.SHORT_BINUNICODE, len(data)) + data
    return _WITH_UINT64(pickle.BINUNICODE8, len(data)) + data


def _integer(number: int) -> bytes:
    if 0 <= number < 256:
        return _WITH_BYTE(pickle.BININT1, number)
    if -(2**31) <= number < 2**31:
        return _WITH_INT32(pickle.BININT, number)
    data = number.to_bytes(number.bit_length() // 8 + 1, "little", signed=True)
    return _WITH_UINT32(pickle.LONG4, len(data)) + data
