"""A file's values by name. The format is told from its first bytes, whatever the file is called."""

import gzip
import io
import json
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainconform.audit.values.pickles import Inert, Storages, meaning_of, named_dtype, unpickled

Values = dict[str, Any]
"""Arrays, numbers, strings, None, `Moment` and `Raw`."""

_MOST_VALUES = 2_000_000
_SAFETENSORS_KINDS = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint", "C": "complex"}
_SAFETENSORS_OTHERS = {"BOOL": "bool", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}


@dataclass(frozen=True)
class Raw:
    """Bytes in a format that is not known."""

    data: bytes


@dataclass(frozen=True)
class Moment:
    """A pickled date, time or duration."""

    text: str


def read_values(data: bytes) -> Values:
    try:
        values: Values = {}
        for name, value in _flattened(*_parsed(data), name="", inside=()):
            values[name if name not in values else f"{name} ({len(values)})"] = value
            if len(values) > _MOST_VALUES:
                raise OverflowError
    # A damaged or foreign file can fail in any way, and is then compared as bytes.
    except Exception:
        return {"": Raw(data)}
    return values


def _parsed(data: bytes) -> tuple[Any, Storages | None]:
    if data.startswith(b"PK\x03\x04"):
        return _zip(zipfile.ZipFile(io.BytesIO(data)))
    if data.startswith(b"\x93NUMPY"):
        return _npy(data), None
    if data[4:9] == b"\0\0\0\0{":
        return _safetensors(data), None
    if data.startswith(b"\x1f\x8b"):
        return read_values(gzip.decompress(data)), None
    if data.startswith((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
        return unpickled(data)
    try:
        return json.loads(data), None
    except json.JSONDecodeError:
        return [json.loads(line) for line in data.splitlines() if line.strip()], None


def _zip(archive: zipfile.ZipFile) -> tuple[Any, Storages | None]:
    names = [name for name in archive.namelist() if not name.endswith("/")]
    folder = names[0].partition("/")[0]
    if f"{folder}/data.pkl" in names:
        return unpickled(archive.read(f"{folder}/data.pkl"))[0], lambda key: archive.read(
            f"{folder}/data/{key}"
        )
    return {name.removesuffix(".npy"): read_values(archive.read(name)) for name in names}, None


def _npy(data: bytes) -> Any:
    try:
        return np.load(io.BytesIO(data), allow_pickle=False)
    except ValueError:
        # An array of objects is a pickle after the header's one line.
        return unpickled(data[data.index(b"\n", 10) + 1 :])[0]


def _safetensors(data: bytes) -> dict[str, Any]:
    start = 8 + int.from_bytes(data[:8], "little")
    tensors: dict[str, Any] = json.loads(data[8:start])
    for name, entry in tensors.items():
        if name != "__metadata__":
            code, (begin, end) = entry["dtype"], entry["data_offsets"]
            letters = code.rstrip("0123456789")
            dtype = _SAFETENSORS_OTHERS.get(code) or _SAFETENSORS_KINDS[letters] + code.removeprefix(letters)
            body = memoryview(data)[start + begin : start + end]
            tensors[name] = np.frombuffer(body, named_dtype(dtype)).reshape(entry["shape"])
    # A checksum would differ where the tensors differ within the tolerance.
    notes = tensors.pop("__metadata__", None) or {}
    return tensors | {key: text for key, text in notes.items() if "checksum" not in key}


def _flattened(
    value: Any, storages: Storages | None, name: str, inside: tuple[int, ...]
) -> Iterator[tuple[str, Any]]:
    if id(value) in inside:
        return
    inside += (id(value),)
    if isinstance(value, Inert):
        if value.name.startswith("datetime."):
            yield name, Moment(repr(value))
        else:
            yield from _flattened(meaning_of(value, storages), storages, name, inside)
    elif isinstance(value, list | tuple) and (array := _as_array(value)) is not None:
        yield name, array
    elif isinstance(value, tuple) and len(value) > 4 and isinstance(value[0], str) and value[0] == "storage":
        yield name, Raw(storages(value[2]) if storages else b"")
    elif isinstance(value, dict | list | tuple | set | frozenset):
        elements = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
        for key, each in elements.items() if isinstance(elements, dict) else enumerate(elements):
            yield from _flattened(each, storages, ".".join(filter(None, [name, str(key)])), inside)
    elif isinstance(value, np.ndarray) and value.dtype.kind == "U":
        yield from _flattened(value.tolist(), storages, name, inside)
    elif isinstance(value, str) and value.startswith("{") and (document := _as_json(value)):
        yield from _flattened(document, storages, name, inside)
    elif isinstance(value, bytes | bytearray | memoryview):
        yield name, np.frombuffer(value, np.uint8)
    else:
        yield name, value.name if isinstance(value, type) and issubclass(value, Inert) else value


def _as_array(elements: Any) -> Any:
    """Numbers in nested lists are one tensor."""
    first = elements
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if type(first) not in (int, float):
        return None
    try:
        array = np.array(elements)
    except (ValueError, OverflowError):
        return None
    # Integers past 63 bits would be rounded.
    is_exact = array.dtype.kind == "i" or (array.dtype.kind == "f" and type(first) is float)
    return array if is_exact else None


def _as_json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None
