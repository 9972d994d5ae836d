"""Reads zip, tar, gzip, bzip2 and xz. It ignores a member's time, owner, mode and compression."""

import bz2
import lzma
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

from trainconform.audit.values.formats import torch_files
from trainconform.audit.values.formats.buffers import PART_BYTES, Buffer, find, open_buffer, starts_with
from trainconform.audit.values.formats.tree import ArchiveMember, Budget, DictNode, Label, MetaKey, RawBytes

ZIP_START = b"PK\x03\x04"
DECOMPRESSORS: dict[bytes, Callable[[], Any]] = {
    b"\x1f\x8b": partial(zlib.decompressobj, wbits=31),
    b"BZh": bz2.BZ2Decompressor,
    b"\xfd7zXZ\0": partial(lzma.LZMADecompressor, memlimit=1 << 28),
}
_END_RECORD = struct.Struct("<12xIIH")  # the directory's size and offset, and the comment's length
_ZIP64_RECORDS = struct.Struct("<4s36xQQ20x")
_LOCAL_HEADER = struct.Struct("<26xHH")
_DESCRIPTOR_SIZES = (12, 16, 20, 24)
_DOS_FOLDER = 0x10
_CHUNK = 1 << 16


def read_zip(data: Buffer, start: int, budget: Budget) -> tuple[Any, int]:
    directory, end = _extent_of_zip(data, start)
    body = data[start:end]
    archive = zipfile.ZipFile(open_buffer(body))
    members = [(each.orig_filename, _content(body, archive, each, budget)) for each in archive.infolist()]
    if torch_files.is_archive([name for name, _ in members]):
        tree = torch_files.read_archive(members, budget)
    else:
        tree = DictNode((_key(name, content), ArchiveMember(content)) for name, content in members)
    for comment in filter(None, [archive.comment, *(each.comment for each in archive.infolist())]):
        tree[MetaKey("comment", shown=True)] = ArchiveMember(comment)
    for gap in _gaps(body[: directory - start], archive.infolist()):
        tree[MetaKey("between members", shown=True)] = RawBytes(gap)
    return tree, end


def _key(name: str, content: Buffer) -> str:
    return name.removesuffix(".npy") if starts_with(content, b"\x93NUMPY") else name


def _extent_of_zip(data: Buffer, start: int) -> tuple[int, int]:
    """Where its directory starts and where it ends. `zipfile` would find only a file's last archive."""
    found = start - 1
    while (at := (found := find(data, b"PK\x05\x06", found + 1))) >= 0:
        size, offset, comment = _END_RECORD.unpack_from(data, at)
        end = at + _END_RECORD.size + comment
        if at - start >= _ZIP64_RECORDS.size:
            mark, *wide = _ZIP64_RECORDS.unpack_from(data, at - _ZIP64_RECORDS.size)
            if mark == b"PK\x06\x06":
                at, (size, offset) = at - _ZIP64_RECORDS.size, wide
        # Offsets count from the archive's start or from the file's. Those of a nested archive do not.
        if at - size in (start + offset, offset) and end <= len(data):
            return at - size, end
    raise ValueError("the archive has no end")


def _content(body: Buffer, archive: zipfile.ZipFile, member: zipfile.ZipInfo, budget: Budget) -> Buffer:
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError("zipfile cannot bound this compression")
    if member.external_attr & _DOS_FOLDER and member.file_size:
        raise ValueError("PyTorch would skip this member, and NumPy would read it")
    budget.spend(member.file_size, values=1)
    with archive.open(member) as file:
        if isinstance(body, bytes) or member.compress_type != zipfile.ZIP_STORED:
            return file.read(member.file_size + 1)
        # Reading it to the end verifies its checksum.
        size = sum(map(len, iter(partial(file.read, PART_BYTES), b"")))
    return body[(start := _start_of(body, member)) : start + size]


def _start_of(body: Buffer, member: zipfile.ZipInfo) -> int:
    return (
        member.header_offset
        + _LOCAL_HEADER.size
        + int(sum(_LOCAL_HEADER.unpack_from(body, member.header_offset)))
    )


def _gaps(body: Buffer, members: list[zipfile.ZipInfo]) -> list[Buffer]:
    """The bytes before the directory that belong to no member."""
    gaps, at, has_descriptor = [], 0, False
    for member in [*sorted(members, key=lambda each: each.header_offset), None]:
        gap = body[at : member.header_offset if member else None]
        if gap and not (has_descriptor and len(gap) in _DESCRIPTOR_SIZES):
            gaps.append(gap)
        if member:
            at = _start_of(body, member) + member.compress_size
            has_descriptor = bool(member.flag_bits & 8)
    return gaps


def read_compressed(magic: bytes, data: Buffer, start: int, budget: Budget) -> tuple[Any, int]:
    """Concatenated streams are one file, as they are for `gzip`."""
    parts = []
    while starts_with(data, magic, start):
        stream = DECOMPRESSORS[magic]()
        while not stream.eof:
            if not (chunk := data[start : start + _CHUNK]):
                raise ValueError("the stream is cut short")
            parts.append(stream.decompress(chunk, budget.bytes_left + 1))
            budget.spend(len(parts[-1]))
            start += len(chunk)
        start -= len(stream.unused_data)
    return ArchiveMember(b"".join(parts)), start


def read_tar(data: Buffer, start: int, budget: Budget) -> tuple[Any, int]:
    file, tree = open_buffer(data, start), DictNode()
    with tarfile.open(fileobj=file, mode="r:") as archive:
        for member in archive:
            budget.spend(max(member.size, 0), values=1)
            if not (content := archive.extractfile(member) if member.isreg() else None):
                tree[member.name] = Label(f"{member.type!r} {member.linkname}")
            elif member.issparse() or not 0 <= member.size <= len(data) - member.offset_data:
                tree[member.name] = ArchiveMember(content.read())
            else:
                tree[member.name] = ArchiveMember(data[member.offset_data : member.offset_data + member.size])
        end = archive.offset
    return tree, len(data) - len(bytes(data[end:]).lstrip(b"\0"))
