"""Reads `.npy` and safetensors."""

import json
import math
from typing import Any

import numpy as np
import xxhash
from numpy.lib import format as npy

from trainconform.audit.values.formats.buffers import Buffer, open_buffer
from trainconform.audit.values.formats.tree import Budget, DictNode, MetaKey, RawBytes, named_dtype
from trainconform.audit.values.formats.unpickling import unpickle

_SAFETENSORS_KINDS = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint", "C": "complex"}
_SAFETENSORS_OTHERS = {"BOOL": "bool", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
# Version 3 differs from 2 only in the encoding of field names.
_NPY_HEADERS = {
    (1, 0): npy.read_array_header_1_0,
    (2, 0): npy.read_array_header_2_0,
    (3, 0): npy.read_array_header_2_0,
}


def read_npy(data: Buffer, start: int, budget: Budget) -> tuple[Any, int]:
    file = open_buffer(data, start)
    shape, is_fortran, dtype = _NPY_HEADERS[npy.read_magic(file)](file)
    if dtype.hasobject:
        return unpickle(file, budget), file.tell()
    flat = np.frombuffer(data, dtype, math.prod(shape), file.tell())
    return flat.reshape(shape, order="F" if is_fortran else "C"), file.tell() + flat.nbytes


def read_safetensors(data: Buffer, start: int, budget: Budget) -> tuple[Any, int]:
    begin = start + 8 + int.from_bytes(data[start : start + 8], "little")
    if begin > len(data):
        raise ValueError("the header is cut short")
    header, body = bytes(data[start + 8 : begin]), memoryview(data)[begin:]
    entries = json.loads(header.decode(), object_pairs_hook=_without_duplicates)
    notes = entries.pop("__metadata__", None) or {}
    tree, end = DictNode(), 0
    for name, entry in sorted(entries.items(), key=lambda each: each[1]["data_offsets"]):
        code, shape, (first, last) = entry.pop("dtype"), entry.pop("shape"), entry.pop("data_offsets")
        if entry or not 0 <= first <= last <= len(body) or min(shape, default=0) < 0:
            raise ValueError("not a tensor's entry")
        letters = code.rstrip("0123456789")
        dtype = _SAFETENSORS_OTHERS.get(code) or _SAFETENSORS_KINDS[letters] + code.removeprefix(letters)
        tree[name] = np.frombuffer(body[first:last], named_dtype(dtype)).reshape(shape)
        if first > end:
            tree[MetaKey("between tensors", shown=True)] = RawBytes(bytes(body[end:first]))
        end = max(end, last)
    _drop_trainrefs_checksums(notes, header, body[:end])
    if notes:
        tree[MetaKey("metadata")] = DictNode(notes.items())
    return tree, begin + end


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) != len(pairs):
        raise ValueError("a key comes twice")
    return found


def _drop_trainrefs_checksums(notes: dict[str, str], header: bytes, body: memoryview) -> None:
    """A correct checksum adds nothing, and would differ even if the values are within the tolerance."""
    if own := notes.get("trainref.header_checksum"):
        covered: dict[str, Buffer] = {
            "header": header.replace(own.encode(), b"0" * 32, 1),
            "data": body,
        }
        for part, content in covered.items():
            if notes.get(f"trainref.{part}_checksum") == xxhash.xxh3_128_hexdigest(content):
                del notes[f"trainref.{part}_checksum"]
