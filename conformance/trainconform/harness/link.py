"""The one-way channel from a child to its supervisor. Outside a child, nothing is sent."""

import os
import pickle
import struct
import threading
from enum import IntEnum

_HEADER = struct.Struct("<BQ")


class Kind(IntEnum):
    STAGE = 1
    EVENT = 2
    HEARTBEAT = 3
    REPLY = 4


_descriptor: int | None = None
_lock = threading.RLock()


def connect(descriptor: int) -> None:
    global _descriptor
    _descriptor = descriptor


def send(kind: Kind, value: object = None) -> None:
    """Unbuffered, so that what was sent survives a SIGKILL."""
    if _descriptor is None:
        return
    payload = pickle.dumps(value)
    unsent = memoryview(_HEADER.pack(kind, len(payload)) + payload)
    with _lock:
        while unsent:
            unsent = unsent[os.write(_descriptor, unsent) :]


def take_messages(received: bytearray) -> list[tuple[int, bytes]]:
    """Remove the whole messages from the front of the buffer, and return them still pickled."""
    messages = []
    while len(received) >= _HEADER.size:
        kind, length = _HEADER.unpack_from(received)
        end = _HEADER.size + length
        if len(received) < end:
            break
        messages.append((kind, bytes(received[_HEADER.size : end])))
        del received[:end]
    return messages
