"""A file's values, each with a readable name and a unique path.

These make no difference: list or tuple, dict or OrderedDict, the order of keys, and object identity.
"""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from trainconform.audit.values.formats.buffers import Buffer, find
from trainconform.audit.values.formats.detection import parse, reader_at
from trainconform.audit.values.formats.pickles import from_stub
from trainconform.audit.values.formats.texts import parse_json
from trainconform.audit.values.formats.torch_files import Storage
from trainconform.audit.values.formats.tree import (
    MAX_DEPTH,
    ArchiveMember,
    Budget,
    DictNode,
    Label,
    MetaKey,
    RawBytes,
    SetNode,
    TooLarge,
)
from trainconform.audit.values.formats.unpickling import Stub

SCRATCH = "<scratch>"
"""Stands for a run's own folder in a string."""

KeyPath = tuple[str | int, ...]
"""An int is a list index, and a string is a key's repr."""

_MAX_INTEGER_BITS = 4096
_PLAIN = (str, int, float, bool, bytes, type(None))


class NamedValue(NamedTuple):
    name: str
    value: Any
    """An array, a number, a string, None, a timedelta, `Timestamp`, `Label` or `RawBytes`."""


def read_values(data: Buffer) -> dict[str, Any]:
    """The file's values by name, without the labels."""
    values: dict[str, Any] = {}
    for name, value in read_entries(data).values():
        if not isinstance(value, Label):
            values[name if name not in values else f"{name} ({len(values)})"] = value
    return values


def read_entries(data: Buffer, folder: str = "") -> dict[KeyPath, NamedValue]:
    """The file's values by path, with any occurrence of `folder` masked."""
    walk = _Walk(Budget(len(data)), folder)
    try:
        return dict(walk.entries(ArchiveMember(data), (), ""))
    # The file exceeds a limit, or a reader failed on it. Bytes can always be compared.
    except Exception:
        return {(): NamedValue("", RawBytes(walk.masked(data)))}


class _Walk:
    def __init__(self, budget: Budget, folder: str) -> None:
        self._budget, self._folder = budget, folder
        self._inside: dict[int, str] = {}

    def masked(self, data: Buffer) -> Buffer:
        folder = os.fsencode(self._folder)
        return bytes(data).replace(folder, b"/" * len(folder)) if folder and find(data, folder) >= 0 else data

    def _masked_text(self, text: str) -> str:
        self._budget.spend(len(text))
        return text.replace(self._folder, SCRATCH) if self._folder else text

    def entries(self, node: Any, path: KeyPath, name: str) -> Iterator[tuple[KeyPath, NamedValue]]:
        self._budget.spend(len(name), values=1)
        if id(node) in self._inside:
            yield path, NamedValue(name, Label(f"a reference to {self._inside[id(node)] or 'the whole'}"))
            return
        if len(self._inside) > 2 * MAX_DEPTH or len(path) > MAX_DEPTH:
            raise TooLarge
        self._inside[id(node)] = name
        if (simpler := self._simpler(node)) is not node:
            yield from self.entries(simpler, path, name)
        elif isinstance(node, DictNode | list | tuple):
            for steps, word, child in self._children(node):
                yield from self.entries(
                    child, path + steps, f"{name}.{word}" if name and word else name or word
                )
        else:
            yield path, NamedValue(name, self._leaf(node))
        del self._inside[id(node)]

    def _simpler(self, node: Any) -> Any:
        """Parse or convert the node by one step. Return the node itself if there is nothing to do."""
        match node:
            case ArchiveMember(data):
                self._budget.spend(len(data))
                return parse(data, self._budget)
            case Stub():
                return from_stub(node, self._budget)
            case Storage():
                return node.whole()
            case DictNode(pairs=[]):
                return Label("an empty dict")
            case list() | tuple():
                array = self._as_array(node, 0)
                return array if array is not None else node or Label("an empty list")
            case SetNode():
                return DictNode([(MetaKey("set"), sorted(node.elements, key=self._sort_key))])
            case bytes() | memoryview() if reader_at(node, 0):
                return DictNode([(MetaKey("bytes"), ArchiveMember(node))])
            case str() if node.startswith("{"):
                with suppress(ValueError, RecursionError):
                    return DictNode([(MetaKey("JSON"), parse_json(node))])
            case np.ndarray() if node.dtype.names:
                return DictNode((field, node[field]) for field in node.dtype.names)
            case np.ndarray() if node.dtype.kind == "U" and node.size:
                self._budget.spend(values=node.size)
                return node.tolist()
        return node

    def _children(self, node: DictNode | list[Any] | tuple[Any, ...]) -> Iterator[tuple[KeyPath, str, Any]]:
        """Yield (path steps, name part, child) for each child."""
        if not isinstance(node, DictNode):
            yield from (((index,), str(index), child) for index, child in enumerate(node))
            return
        seen: Counter[str] = Counter()
        for index, (key, child) in enumerate(node.pairs):
            key = bytes(key) if isinstance(key, memoryview) else key
            if isinstance(key, MetaKey):
                step, word = key.text and f"<{key.text}>", key.text if key.shown else ""
            elif type(key) in _PLAIN or (type(key) is tuple and all(type(each) in _PLAIN for each in key)):
                step, word = self._masked_text(repr(key)), self._masked_text(str(key))
            elif len(plain := list(self.entries(key, (), ""))) == 1 and _is_scalar(plain[0][1].value):
                word = str(plain[0][1].value)
                step = repr(word) if isinstance(plain[0][1].value, str) else word
            else:
                # Such as an optimizer's state, which is keyed by the parameters.
                yield ("<key>", index), f"{index}.key", key
                step, word = f"<value {index}>", str(index)
            seen[step] += 1
            steps = [step, f"<again {seen[step]}>" if seen[step] > 1 else ""]
            yield tuple(filter(None, steps)), word, child

    def _leaf(self, node: Any) -> Any:
        match node:
            case str():
                return self._masked_text(node)
            case bytes() | memoryview():
                self._budget.spend(len(node))
                return np.frombuffer(self.masked(node), np.uint8)
            case RawBytes(data):
                return RawBytes(self.masked(data))
            case int() if node.bit_length() > _MAX_INTEGER_BITS:
                return self._masked_text(hex(node))
            case np.ndarray():
                self._budget.spend(max(node.nbytes, node.size))
            case type() if issubclass(node, Stub):
                return Label(node.name)
        return node

    def _as_array(self, elements: Any, depth: int) -> Any:
        """Numbers of one type, in nested lists of one shape, are one tensor."""
        self._budget.spend(8 * len(elements) + 512)
        kinds = set(map(type, elements))
        if kinds == {float} or (kinds == {int} and max(map(abs, elements)) < 1 << 63):
            return np.array(elements)
        if not kinds or not kinds <= {list, tuple} or depth > 8:
            return None
        rows: list[Any] = []
        for each in elements:
            row = self._as_array(each, depth + 1)
            if row is None or (rows and (row.shape, row.dtype) != (rows[0].shape, rows[0].dtype)):
                return None
            rows.append(row)
        return np.stack(rows)

    def _sort_key(self, element: Any) -> list[tuple[str, bytes | str]]:
        return [
            (f"{path} {type(value)}", value.tobytes() if isinstance(value, np.ndarray) else repr(value))
            for path, (_, value) in self.entries(element, (), "")
        ]


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str) or (
        isinstance(value, np.ndarray) and not value.ndim and value.dtype.kind in "iu"
    )
