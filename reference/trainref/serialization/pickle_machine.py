"""Read pickle opcodes, protocols 2 to 5, into inert data.

Python's own unpickler allocates whatever length or memo index a file claims, and copies every array once.
This one knows only the opcodes that a saved state needs, and reads arrays straight into their final memory.
"""

import pickle
import struct
from collections.abc import Callable
from typing import Any

from trainref.serialization.dtypes import bfloat16
from trainref.serialization.errors import DamagedFileError
from trainref.serialization.pickle_calls import Calls, Payload, StoredDType
from trainref.serialization.pickle_writer import BFLOAT16_NOTE
from trainref.serialization.streams import HashingReader
from trainref.serialization.values import DICT_TYPES, MAX_DEPTH, MAX_INTEGER_BYTES, PLAIN_TYPES

_MAX_OPEN_MARKS = MAX_DEPTH + 8  # an array's own spelling opens a few more
_MAX_NAME_BYTES = 200

_UINT8, _UINT16, _UINT32, _UINT64, _INT32 = (struct.Struct(f"<{code}") for code in "BHIQi")
_DOUBLE = struct.Struct(">d")


def too_deep() -> DamagedFileError:
    return DamagedFileError(f"it holds itself, or is nested over {MAX_DEPTH} levels deep")


def run_pickle(source: HashingReader, calls: Calls, *, arrays_in_bytes: bool) -> object:
    """The one value that all of `source` builds. Paddle keeps `arrays_in_bytes`; we, in bytearrays."""
    machine = _Machine(source, calls)
    actions = _ACTIONS_FOR_PADDLE if arrays_in_bytes else _ACTIONS
    read = source.read_up_to
    try:
        while (opcode := read(1)) != pickle.STOP:
            if opcode not in actions:
                raise _unknown(opcode)
            actions[opcode](machine)
    except DamagedFileError:
        raise
    except (LookupError, ValueError, struct.error) as error:
        raise DamagedFileError("it is cut short or damaged: its pickle is malformed") from error
    if len(machine.stack) != 1 or machine.outer_stacks:
        raise DamagedFileError("it is damaged: its pickle does not build exactly one value")
    if read(1):
        raise DamagedFileError("it has unknown bytes after the end of its pickle")
    return machine.stack[0]


def _unknown(opcode: bytes) -> DamagedFileError:
    if not opcode:
        return DamagedFileError("it is cut short: its pickle has no end")
    return DamagedFileError(f"it is damaged, or holds more than tensors and plain values (opcode {opcode!r})")


class _Machine:
    def __init__(self, source: HashingReader, calls: Calls) -> None:
        self.stack: list[Any] = []
        self.outer_stacks: list[list[Any]] = []  # one for each open MARK
        self._memo: dict[int, object] = {}
        self._source = source
        self._read = source.read_up_to
        self._calls = calls

    def _number(self, layout: struct.Struct) -> Any:
        return layout.unpack(self._read(layout.size))[0]

    # Values

    def protocol(self) -> None:
        if not 2 <= (protocol := self._number(_UINT8)) <= 5:
            raise DamagedFileError(f"it is a pickle of protocol {protocol}, expected 2 to 5")

    def frame(self) -> None:
        self._number(_UINT64)  # only a hint for buffering

    def number(self, layout: struct.Struct) -> None:
        self.stack.append(self._number(layout))

    def long_integer(self, length: struct.Struct) -> None:
        if (count := self._number(length)) > MAX_INTEGER_BYTES:
            raise DamagedFileError(f"it holds an integer of {count} bytes; the limit is {MAX_INTEGER_BYTES}")
        self.stack.append(int.from_bytes(self._source.read(count), "little", signed=True))

    def string(self, length: struct.Struct) -> None:
        self.stack.append(self._source.read(self._number(length)).decode("utf-8", "surrogatepass"))

    def byte_string(self, length: struct.Struct) -> None:
        self.stack.append(self._source.read(self._number(length)))

    def payload(self, length: struct.Struct) -> None:
        self.stack.append(Payload(self._source.read_buffer(self._number(length))))

    def pop_note(self) -> None:
        text = self.stack.pop()
        if type(text) is str and text == BFLOAT16_NOTE:
            self.stack[-1] = StoredDType(bfloat16())

    # Containers

    def mark(self) -> None:
        if len(self.outer_stacks) >= _MAX_OPEN_MARKS:
            raise too_deep()
        self.outer_stacks.append(self.stack)
        self.stack = []

    def _take(self, count: int | None) -> list[Any]:
        """The top `count` values, or with None all since the last MARK."""
        if count is None:
            items, self.stack = self.stack, self.outer_stacks.pop()
            return items
        if len(self.stack) < count:
            raise IndexError("too few values on the stack")
        items = self.stack[-count:]
        del self.stack[-count:]
        return items

    def make_tuple(self, count: int | None) -> None:
        items = self._take(count)
        self.stack.append(tuple(items))

    def append(self, count: int | None) -> None:
        items = self._take(count)
        if type(self.stack[-1]) is not list:
            raise DamagedFileError("it is damaged: it appends to something that is not a list")
        self.stack[-1].extend(items)

    def set_items(self, count: int | None) -> None:
        items = self._take(count)
        keys, values = items[::2], items[1::2]
        # Hashing a deeply nested tuple would overflow the C stack.
        if type(self.stack[-1]) not in DICT_TYPES or not PLAIN_TYPES.issuperset(map(type, keys)):
            raise DamagedFileError("it is damaged, or holds a dict whose keys are not strings or numbers")
        self.stack[-1].update(zip(keys, values, strict=True))

    # The memo

    def memoize(self) -> None:
        self._memo[len(self._memo)] = self.stack[-1]

    def put(self, index: struct.Struct) -> None:
        self._memo[self._number(index)] = self.stack[-1]

    def get(self, index: struct.Struct) -> None:
        self.stack.append(self._memo[self._number(index)])

    # Calls

    def global_from_lines(self) -> None:
        module, name = (self._source.read_line(_MAX_NAME_BYTES).decode() for _ in range(2))
        self.stack.append(self._calls.find(module, name))

    def global_from_stack(self) -> None:
        module, name = self._take(2)
        if type(module) is not str or type(name) is not str:
            raise DamagedFileError("it is damaged: a function's name is not a string")
        self.stack.append(self._calls.find(module, name))

    def reduce(self) -> None:
        arguments = self.stack.pop()
        self.stack[-1] = self._calls.call(self.stack[-1], arguments)

    def build(self) -> None:
        state = self.stack.pop()
        self._calls.fill(self.stack[-1], state)


_ACTIONS: dict[bytes, Callable[[_Machine], None]] = {
    pickle.PROTO: _Machine.protocol,
    pickle.FRAME: _Machine.frame,
    pickle.NONE: lambda machine: machine.stack.append(None),
    pickle.NEWTRUE: lambda machine: machine.stack.append(True),
    pickle.NEWFALSE: lambda machine: machine.stack.append(False),
    pickle.EMPTY_TUPLE: lambda machine: machine.stack.append(()),
    pickle.EMPTY_LIST: lambda machine: machine.stack.append([]),
    pickle.EMPTY_DICT: lambda machine: machine.stack.append({}),
    pickle.BININT1: lambda machine: machine.number(_UINT8),
    pickle.BININT2: lambda machine: machine.number(_UINT16),
    pickle.BININT: lambda machine: machine.number(_INT32),
    pickle.BINFLOAT: lambda machine: machine.number(_DOUBLE),
    pickle.LONG1: lambda machine: machine.long_integer(_UINT8),
    pickle.LONG4: lambda machine: machine.long_integer(_UINT32),
    pickle.SHORT_BINUNICODE: lambda machine: machine.string(_UINT8),
    pickle.BINUNICODE: lambda machine: machine.string(_UINT32),
    pickle.BINUNICODE8: lambda machine: machine.string(_UINT64),
    pickle.SHORT_BINBYTES: lambda machine: machine.byte_string(_UINT8),
    pickle.BINBYTES8: lambda machine: machine.byte_string(_UINT64),
    pickle.BYTEARRAY8: lambda machine: machine.payload(_UINT64),
    pickle.POP: _Machine.pop_note,
    pickle.MARK: _Machine.mark,
    pickle.TUPLE1: lambda machine: machine.make_tuple(1),
    pickle.TUPLE2: lambda machine: machine.make_tuple(2),
    pickle.TUPLE3: lambda machine: machine.make_tuple(3),
    pickle.TUPLE: lambda machine: machine.make_tuple(None),
    pickle.APPEND: lambda machine: machine.append(1),
    pickle.APPENDS: lambda machine: machine.append(None),
    pickle.SETITEM: lambda machine: machine.set_items(2),
    pickle.SETITEMS: lambda machine: machine.set_items(None),
    pickle.MEMOIZE: _Machine.memoize,
    pickle.BINPUT: lambda machine: machine.put(_UINT8),
    pickle.LONG_BINPUT: lambda machine: machine.put(_UINT32),
    pickle.BINGET: lambda machine: machine.get(_UINT8),
    pickle.LONG_BINGET: lambda machine: machine.get(_UINT32),
    pickle.GLOBAL: _Machine.global_from_lines,
    pickle.STACK_GLOBAL: _Machine.global_from_stack,
    pickle.REDUCE: _Machine.reduce,
    pickle.BUILD: _Machine.build,
}
_ACTIONS_FOR_PADDLE = _ACTIONS | {
    pickle.BINBYTES: lambda machine: machine.payload(_UINT32),
    pickle.BINBYTES8: lambda machine: machine.payload(_UINT64),
}
