"""The one-way channel from a child to its supervisor. Outside a child, nothing is sent."""

import pickle
import socket
import struct
import threading
from enum import IntEnum

_HEADER = struct.Struct("<BQ")


class MessageKind(IntEnum):
    STAGE = 1
    EVENT = 2
    HEARTBEAT = 3
    REPLY = 4
    MEET = 5


# A socket, so that faults injected into file writes never hit it.
_channel: socket.socket | None = None
_lock = threading.RLock()


def connect(channel: socket.socket) -> None:
    global _channel
    _channel = channel


def disconnect() -> None:
    global _channel
    _channel = None


def send(kind: MessageKind, value: object = None) -> None:
    """Unbuffered, so that what was sent survives a SIGKILL."""
    if _channel is not None:
        payload = pickle.dumps(value)
        with _lock:
            _channel.sendall(_HEADER.pack(kind, len(payload)) + payload)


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
