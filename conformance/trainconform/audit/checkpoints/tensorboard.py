"""Reads the steps and tags in a TensorBoard event file: TFRecords that each hold an `Event` message."""

import struct
from collections.abc import Iterator
from contextlib import suppress

_STEP, _SUMMARY, _SESSION_LOG = 2, 5, 7
_SESSION_START = 1
_FIXED_BYTES = {1: 8, 5: 4}


def is_event_file(data: bytes) -> bool:
    return b"brain.Event:" in data[12:48]


def lines_in(data: bytes) -> Iterator[str]:
    for event in _events(data):
        summary = event.get(_SUMMARY)
        for _, value in _fields(summary) if isinstance(summary, bytes) else ():
            tag = dict(_fields(value)).get(1) if isinstance(value, bytes) else None
            if isinstance(tag, bytes):
                yield f"{tag.decode(errors='replace')} at step {event.get(_STEP, 0)!r}"


def purge_step(data: bytes) -> int | None:
    """TensorBoard hides the earlier files' events from this step on, as with `SummaryWriter(purge_step=)`."""
    for event in _events(data) if is_event_file(data) else ():
        log, step = event.get(_SESSION_LOG), event.get(_STEP, 0)
        if isinstance(log, bytes) and dict(_fields(log)).get(1) == _SESSION_START and isinstance(step, int):
            return step
    return None


def _events(data: bytes) -> Iterator[dict[int, int | bytes]]:
    """A record is its length, a checksum, the message and another checksum. A kill may cut the last."""
    at = 0
    while at + 12 <= len(data):
        (length,) = struct.unpack_from("<Q", data, at)
        if at + 16 + length <= len(data):
            yield dict(_fields(data[at + 12 : at + 12 + length]))
        at += 16 + length


def _fields(message: bytes) -> Iterator[tuple[int, int | bytes]]:
    at = 0
    with suppress(IndexError):
        while at < len(message):
            key, at = _varint(message, at)
            size, at = (_FIXED_BYTES[key & 7], at) if key & 7 in _FIXED_BYTES else _varint(message, at)
            if key & 7:
                yield key >> 3, message[at : at + size]
                at += size
            else:
                yield key >> 3, size


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while data[at] & 0x80:
        value, shift, at = value | (data[at] & 0x7F) << shift, shift + 7, at + 1
    return value | data[at] << shift, at + 1
