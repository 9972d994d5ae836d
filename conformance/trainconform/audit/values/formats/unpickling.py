"""Unpickles with stubs in place of classes and functions, so nothing is ever imported or called."""

import pickle
from collections.abc import Callable
from functools import partial
from typing import Any

from trainconform.audit.values.formats.buffers import BufferFile, take
from trainconform.audit.values.formats.tree import Budget, DictNode, SetNode

PICKLE_STARTS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


class Stub:
    """Stands for any class or function in a pickle, and records what is done to it."""

    name = ""
    arguments: tuple[Any, ...]
    states: list[Any]
    items: DictNode
    elements: list[Any]

    def __new__(cls, *arguments: Any) -> "Stub":
        made = super().__new__(cls)
        made.arguments, made.states, made.items, made.elements = arguments, [], DictNode(), []
        return made

    def __call__(self, *arguments: Any) -> "Stub":
        return Stub(self, *arguments)

    def __setstate__(self, state: Any) -> None:
        self.states.append(state)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, element: Any) -> None:
        self.elements.append(element)


class _Unpickler(pickle._Unpickler):
    """The C unpickler allocates whatever a damaged index asks for, and overflows its stack on a deep key."""

    stack: list[Any]
    read: Callable[[int], bytes]
    pop_mark: Callable[[], list[Any]]

    def __init__(self, file: BufferFile, budget: Budget, rename: Callable[[str], str]) -> None:
        super().__init__(file, encoding="latin1")
        self._file, self._budget, self._rename = file, budget, rename

    def find_class(self, module: str, name: str) -> type[Stub]:
        self._budget.spend(size=4096)
        return type("Stub", (Stub,), {"name": self._rename(f"{module}.{name}")})

    def get_extension(self, code: int) -> None:
        self.stack.append(self.find_class("copyreg", f"extension {code}"))

    def _empty_dict(self) -> None:
        self.stack.append(DictNode())

    def _dict(self) -> None:
        flat = self.pop_mark()
        self.stack.append(DictNode(zip(flat[::2], flat[1::2], strict=True)))

    def _empty_set(self) -> None:
        self.stack.append(SetNode())

    def _frozenset(self) -> None:
        elements = self.pop_mark()
        self.stack.append(SetNode(elements))

    def _bytes(self, width: int) -> None:
        size = int.from_bytes(self.read(width), "little")
        frame = self._unframer.current_frame  # type: ignore[attr-defined]
        is_in_frame = frame and frame.tell() < frame.getbuffer().nbytes
        self.stack.append(self.read(size) if is_in_frame else take(self._file, size))

    def _frame(self) -> None:
        size, unframer = int.from_bytes(self.read(8), "little"), self._unframer  # type: ignore[attr-defined]
        unframer.load_frame(size)
        if unframer.current_frame.getbuffer().nbytes != size:
            raise pickle.UnpicklingError("a frame is cut short")

    def _object_with_keywords(self) -> None:
        *_, kind, arguments, keywords = self.stack
        self.stack[-3:] = [kind(*arguments, keywords)]

    dispatch: Any = pickle._Unpickler.dispatch | {  # type: ignore[misc]
        pickle.EMPTY_DICT[0]: _empty_dict,
        pickle.DICT[0]: _dict,
        pickle.EMPTY_SET[0]: _empty_set,
        pickle.FROZENSET[0]: _frozenset,
        pickle.BINBYTES[0]: partial(_bytes, width=4),
        pickle.BINBYTES8[0]: partial(_bytes, width=8),
        pickle.BYTEARRAY8[0]: partial(_bytes, width=8),
        pickle.FRAME[0]: _frame,
        pickle.NEWOBJ_EX[0]: _object_with_keywords,
    }


def unpickle(
    file: BufferFile,
    budget: Budget,
    persistent_load: Callable[[Any], Any] = Stub,
    rename: Callable[[str], str] = str,
) -> Any:
    """The next pickle's contents. The file is left at its end."""
    unpickler = _Unpickler(file, budget, rename)
    unpickler.persistent_load = persistent_load  # type: ignore[method-assign, assignment]
    found = unpickler.load()
    if (frame := unpickler._unframer.current_frame) and frame.read():  # type: ignore[attr-defined]
        raise pickle.UnpicklingError("a frame claims bytes past the end")
    return found
