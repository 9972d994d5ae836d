"""Splits a file into the documents that it holds. It detects formats by their first bytes, not by name."""

import struct
from collections.abc import Callable
from functools import partial
from typing import Any

import xxhash

from trainconform.audit.values.formats import archives, arrays, torch_files
from trainconform.audit.values.formats.buffers import Buffer, find, open_buffer, starts_with
from trainconform.audit.values.formats.texts import read_text
from trainconform.audit.values.formats.tree import Budget, Label, RawBytes, TooLarge, annotated
from trainconform.audit.values.formats.unpickling import PICKLE_STARTS, unpickle

Reader = Callable[[Buffer, int, Budget], tuple[Any, int]]
"""Returns the document that starts at an offset, and where it ends. It raises if there is none."""


def parse(data: Buffer, budget: Budget) -> Any:
    """The one document, or a list of them. What no reader accepts becomes `RawBytes`."""
    documents, at = [], 0
    while at < len(data):
        budget.spend(values=1)
        reader = reader_at(data, at)
        document, at = (reader and _attempt(reader, data, at, budget)) or _read_unknown(data, at, budget)
        documents.append(document)
    if not documents:
        return Label("an empty file")
    return documents[0] if len(documents) == 1 else documents


def reader_at(data: Buffer, at: int) -> Reader | None:
    if starts_with(data, b"\0\0\0\0{", at + 4):
        return arrays.read_safetensors
    if starts_with(data, archives.ZIP_START, at):
        return archives.read_zip
    if starts_with(data, b"\x93NUMPY", at):
        return arrays.read_npy
    if starts_with(data, PICKLE_STARTS, at):
        return _read_pickle
    for magic in archives.DECOMPRESSORS:
        if starts_with(data, magic, at):
            return partial(archives.read_compressed, magic)
    return archives.read_tar if starts_with(data, (b"ustar\0", b"ustar  \0"), at + 257) else None


def _attempt(reader: Reader, data: Buffer, at: int, budget: Budget) -> tuple[Any, int] | None:
    try:
        return reader(data, at, budget)
    except TooLarge:
        raise
    # A damaged or foreign file can fail in any way.
    except Exception:
        return None


def _read_unknown(data: Buffer, at: int, budget: Budget) -> tuple[Any, int]:
    if text := _attempt(lambda *_: (read_text(data[at:], budget), len(data)), data, at, budget):
        return text
    # An archive may have anything in front of it.
    start = find(data, archives.ZIP_START, at + 1)
    if start > 0 and (found := _attempt(archives.read_zip, data, start, budget)):
        return [RawBytes(data[at:start]), found[0]], found[1]
    return RawBytes(data[at:]), len(data)


def _read_pickle(data: Buffer, start: int, budget: Budget) -> tuple[Any, int]:
    file = open_buffer(data, start)
    root = unpickle(file, budget)
    if type(root) is int and root == torch_files.LEGACY_MAGIC:
        root, label = torch_files.read_legacy(file, budget)
        return annotated(root, format=label), file.tell()
    end = file.tell()
    if starts_with(data, b"TRAINREF", end + 36) and starts_with(
        data, trailer := _trailer(data[start:end]), end
    ):
        end += len(trailer)
    return root, end


def _trailer(pickled: Buffer) -> bytes:
    """The trailer that trainref puts after a pickle. A correct one is skipped."""
    fields = struct.pack("<IQ16s", 1, len(pickled), xxhash.xxh3_128_digest(pickled))
    return fields + xxhash.xxh3_64_digest(fields) + b"TRAINREF"
