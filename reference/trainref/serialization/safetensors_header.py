"""The JSON header of a safetensors file, with our version and checksums in its metadata.

Any one of our metadata keys makes a file ours, and then all must be right, so a flipped bit in one of them
does not let the file pass as another writer's. Every later version keeps the version's key and the header's
own checksum, so that a reader can tell a newer file from a damaged one.
"""

import json
from typing import Any, NamedTuple

import xxhash

from trainref.device import DType, as_dtype
from trainref.serialization.dtypes import checked_shape
from trainref.serialization.errors import DamagedFileError, check_version

VERSION = 1
MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit
METADATA = "__metadata__"
_BLANK_CHECKSUM = "0" * 32

_VERSION = "trainref.version"
_HEADER_CHECKSUM = "trainref.header_checksum"
_DATA_CHECKSUM = "trainref.data_checksum"
_ARRAYS = "trainref.arrays"
_OUR_KEYS = frozenset({_VERSION, _HEADER_CHECKSUM, _DATA_CHECKSUM, _ARRAYS})

_DTYPE_NAMES = {
    "BOOL": "bool",
    "I8": "int8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
    "U8": "uint8",
    "U16": "uint16",
    "U32": "uint32",
    "U64": "uint64",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
}
DTYPE_CODES = {name: code for code, name in _DTYPE_NAMES.items()}


class HeaderEntry(NamedTuple):
    """One tensor. `start` and `end` count from the end of the header."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    start: int
    end: int
    is_tensor: bool


def encode_header(entries: list[HeaderEntry]) -> bytes:
    """The header with blank checksums, padded so that the data after it is aligned."""
    metadata = {
        _VERSION: str(VERSION),
        _HEADER_CHECKSUM: _BLANK_CHECKSUM,
        _DATA_CHECKSUM: _BLANK_CHECKSUM,
        _ARRAYS: json.dumps([entry.name for entry in entries if not entry.is_tensor]),
    }
    header: dict[str, object] = {METADATA: metadata}
    codes = {dtype: DTYPE_CODES[dtype.name] for dtype in {entry.dtype for entry in entries}}
    for name, dtype, shape, start, end, _ in entries:
        header[name] = {"dtype": codes[dtype], "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(f"its header would take {len(text)} bytes; safetensors allows {MAX_HEADER_BYTES}")
    return text + b" " * (-len(text) % 8)


def sealed(header: bytes, data_checksum: str) -> bytes:
    """`header` with its checksums filled in. The header's own is taken while its digits are still zeros."""
    header = _replace(header, _DATA_CHECKSUM, _BLANK_CHECKSUM, data_checksum)
    return _replace(header, _HEADER_CHECKSUM, _BLANK_CHECKSUM, xxhash.xxh3_128_hexdigest(header))


def decode_header(text: bytes) -> tuple[list[HeaderEntry], str | None]:
    """The entries, in the header's order, and the data's checksum if the file is ours."""
    header = _parse(text, dict)
    metadata = header.pop(METADATA, None) or {}
    if type(metadata) is not dict or not all(type(value) is str for value in metadata.values()):
        raise DamagedFileError("it is damaged: its metadata is not a map of strings")
    arrays: set[str] = set()
    if not _OUR_KEYS.isdisjoint(metadata):
        _check_seal(text, metadata)
        arrays = {
            name for name in _parse(metadata[_ARRAYS].encode(errors="replace"), list) if type(name) is str
        }
    entries = [_entry(name, fields, is_tensor=name not in arrays) for name, fields in header.items()]
    return entries, metadata.get(_DATA_CHECKSUM)


def _check_seal(text: bytes, metadata: dict[str, str]) -> None:
    expected = metadata.get(_HEADER_CHECKSUM, "")
    if xxhash.xxh3_128_hexdigest(_replace(text, _HEADER_CHECKSUM, expected, _BLANK_CHECKSUM)) != expected:
        raise DamagedFileError(
            "its header does not match its checksum: it is damaged, "
            "or another program rewrote it and kept the trainref.* metadata"
        )
    version = metadata.get(_VERSION, "")
    if not (version.isdecimal() and len(version) < 10):
        raise DamagedFileError(f"its format version is {version[:20]!r}, expected a number")
    check_version(int(version), VERSION)
    if missing := _OUR_KEYS.difference(metadata):
        raise DamagedFileError(f"it is damaged: its metadata lacks {sorted(missing)}")


def _replace(header: bytes, key: str, old: str, new: str) -> bytes:
    return header.replace(f'"{key}":"{old}"'.encode(errors="replace"), f'"{key}":"{new}"'.encode(), 1)


def _parse(text: bytes, expected: type) -> Any:
    try:
        value = json.loads(text.decode())
    except RecursionError:
        raise DamagedFileError("it is damaged: its header is nested too deeply") from None
    except ValueError as error:
        raise DamagedFileError(f"it is damaged: its header is not JSON ({error})") from error
    if type(value) is not expected:
        raise DamagedFileError(f"its header has a {type(value).__name__}, expected a {expected.__name__}")
    return value


def _entry(name: str, fields: object, *, is_tensor: bool) -> HeaderEntry:
    match fields:
        case {"dtype": str(code), "shape": shape, "data_offsets": [int(start), int(end)]}:
            if code not in _DTYPE_NAMES:
                known = ", ".join(_DTYPE_NAMES)
                raise DamagedFileError(f"{name[:100]!r} has dtype {code[:20]!r}, expected one of {known}")
            dtype = as_dtype(_DTYPE_NAMES[code])
            return HeaderEntry(name, dtype, checked_shape(shape, dtype, end - start), start, end, is_tensor)
    raise DamagedFileError(f"it is damaged: {name[:100]!r} lacks a dtype, a shape or its offsets")
