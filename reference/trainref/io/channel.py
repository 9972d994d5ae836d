"""Messages between a loader and one worker: small ones by socket, large ones through shared memory.

The memory has no name, so the kernel frees it with its last user, however that user ends. A receiver
copies each message out, so nothing that it keeps can be overwritten.
"""

import os
import pickle
import socket
import struct
import tempfile
from io import FileIO
from typing import Any

import numpy as np

from trainref.ipc import pickle_out_of_band

MAX_IN_FLIGHT = 128
# All unread messages must fit in the socket's buffer, or a sender could wait on a stuck receiver.
_SOCKET_BYTES = 64 * 1024
_LARGE_ARRAY_BYTES = 16 * 1024
_HEADER = struct.Struct("qqq")  # offset in shared memory, number of arrays, size of the pickle
_IN_SOCKET = -1


def anonymous_memory() -> FileIO:
    if hasattr(os, "memfd_create"):
        return FileIO(os.memfd_create("trainref-loader"), "r+")
    return tempfile.TemporaryFile(buffering=0)


def pack(message: object) -> list[memoryview]:
    return pickle_out_of_band(message, _LARGE_ARRAY_BYTES)


class Channel:
    """One end of the link. At most `depth` messages may be unread in each direction.

    Without an `outbox`, large messages use the socket too. A lost peer raises EOFError or ConnectionError.
    """

    def __init__(self, link: socket.socket, outbox: FileIO | None, inbox: FileIO | None, depth: int) -> None:
        self._link = link
        self._outbox = outbox
        self._inbox = inbox
        self._regions = [range(0)] * depth  # of the outbox, used in turn
        self._sent = 0

    def send(self, parts: list[memoryview]) -> None:
        sizes = [part.nbytes for part in parts]
        listed_sizes = struct.pack(f"{len(sizes) - 1}q", *sizes[1:])
        pieces: list[bytes | memoryview]
        if self._outbox is None or sum(sizes) <= _SOCKET_BYTES // len(self._regions):
            pieces = [_HEADER.pack(_IN_SOCKET, len(parts) - 1, sizes[0]), listed_sizes, *parts]
        else:
            offset = self._reserve(sum(sizes))
            self._outbox.seek(offset)
            for part in parts:
                while part:
                    part = part[self._outbox.write(part) :]
            pieces = [_HEADER.pack(offset, len(parts) - 1, sizes[0]), listed_sizes]
        self._link.sendall(b"".join(pieces), socket.MSG_NOSIGNAL)
        self._sent += 1

    def receive(self) -> Any:
        offset, count, pickle_size = _HEADER.unpack(self._read(_HEADER.size))
        parts = []
        for size in (pickle_size, *(self._read(8 * count).cast("q") if count else ())):
            parts.append(self._read(size, offset))
            if offset != _IN_SOCKET:
                offset += size
        return pickle.loads(parts[0], buffers=parts[1:])

    def _reserve(self, size: int) -> int:
        turn = self._sent % len(self._regions)
        if len(self._regions[turn]) < size:
            # Untouched pages cost nothing, and doubling bounds what outgrown regions waste.
            start = max(region.stop for region in self._regions)
            self._regions[turn] = range(start, start + 2 * size)
        return self._regions[turn].start

    def _read(self, size: int, offset: int = _IN_SOCKET) -> memoryview:
        buffer = np.empty(size, np.uint8).data
        filled = 0
        while filled < size:
            if offset == _IN_SOCKET or self._inbox is None:
                count = self._link.recv_into(buffer[filled:])
            else:
                count = os.preadv(self._inbox.fileno(), [buffer[filled:]], offset + filled)
            if count == 0:
                raise EOFError("the other end of the channel has closed")
            filled += count
        return buffer
