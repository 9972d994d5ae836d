"""Messages between a loader and one worker: small ones by socket, larger ones through shared memory.

The receiver copies a message out, so nothing that it keeps can be overwritten. Only a worker's largest arrays
are not copied but lent, as loans.py describes.
"""

import errno
import os
import pickle
import socket
import struct
from array import array
from collections.abc import Sequence
from io import FileIO
from itertools import chain
from typing import Any

import numpy as np

from trainref.io import loans
from trainref.io.memory_files import read_at, write_at
from trainref.io.packing import Packed, Pieces

MAX_IN_FLIGHT = 128
# All unread messages must fit in the socket's buffer, or a sender could wait on a stuck receiver.
_SOCKET_BYTES = 64 * 1024
_HEADER = struct.Struct("qqq")  # offset in shared memory, number of arrays, size of the pickle
_ARRAY = struct.Struct("qq")  # its size, and the number of its loan
_IN_SOCKET = _NOT_LENT = -1


class Channel:
    """One end of the link. At most `depth` messages may be unread in each direction.

    Without an `outbox`, large messages use the socket too. A lost peer raises EOFError or ConnectionError.
    """

    def __init__(
        self,
        link: socket.socket,
        outbox: FileIO | None,
        inbox: FileIO | None,
        depth: int,
        lender: loans.Lender | None = None,
    ) -> None:
        self.borrower = loans.Borrower()
        self._link = link
        self._outbox = outbox
        self._inbox = inbox
        self._lender = lender if outbox else None
        self._regions = [range(0)] * depth  # of the outbox, used in turn
        self._turn = 0
        self._small_bytes = _SOCKET_BYTES // depth
        self._descriptor_bytes = socket.CMSG_SPACE(loans.MAX_FILES * array("i").itemsize)
        # Plain integers, since the operators of an enum are slow.
        self._no_signal, self._close_on_exec = int(socket.MSG_NOSIGNAL), int(socket.MSG_CMSG_CLOEXEC)

    def send(self, message: Packed) -> None:
        pickled, arrays = message
        if not arrays and len(pickled) <= self._small_bytes:
            self._link.sendall(_HEADER.pack(_IN_SOCKET, 0, len(pickled)) + pickled, self._no_signal)
            return
        sizes = [sum(map(len, pieces)) for pieces in arrays]
        numbers = self._lend(arrays, sizes)
        try:
            self._send_large(message, sizes, numbers)
        except OSError as error:
            if error.errno != errno.ETOOMANYREFS:  # this user has too many descriptors on their way
                raise
            self.take_back([(number, False) for number in numbers])
            self._send_large(message, sizes, [_NOT_LENT] * len(arrays))

    def take_back(self, returned: loans.Returned) -> None:
        if self._lender is not None:
            self._lender.take_back(returned)

    def receive(self) -> Any:
        header, attached, _, _ = self._link.recvmsg(_HEADER.size, self._descriptor_bytes, self._close_on_exec)
        descriptors = array("i", attached[-1][2]) if attached else ()
        try:
            if len(header) < _HEADER.size:
                header += self._read(_HEADER.size - len(header))
            offset, count, pickle_size = _HEADER.unpack(header)
            if count or offset != _IN_SOCKET or pickle_size > _SOCKET_BYTES:
                return self._receive_large(offset, count, pickle_size, descriptors)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        pickled = self._link.recv(pickle_size)
        if len(pickled) < pickle_size:
            pickled += self._read(pickle_size - len(pickled))
        return pickle.loads(pickled)

    def _lend(self, arrays: Sequence[Pieces], sizes: list[int]) -> list[int]:
        numbers = [_NOT_LENT] * len(arrays)
        if self._lender is not None:
            large = [index for index, size in enumerate(sizes) if size >= loans.MIN_BYTES]
            for index in sorted(large, key=sizes.__getitem__, reverse=True):
                if (number := self._lender.lend(arrays[index], sizes[index], len(large))) is not None:
                    numbers[index] = number
        return numbers

    def _send_large(self, message: Packed, sizes: list[int], numbers: list[int]) -> None:
        pickled, arrays = message
        copied = (pieces for pieces, number in zip(arrays, numbers, strict=True) if number == _NOT_LENT)
        body = [pickled, *chain.from_iterable(copied)]
        offset, size = _IN_SOCKET, sum(map(len, body))
        if self._outbox is not None and size > self._small_bytes:
            offset = self._reserve(size)
            write_at(self._outbox, offset, body)
            body = []
        header = _HEADER.pack(offset, len(arrays), len(pickled))
        data = memoryview(b"".join([header, *map(_ARRAY.pack, sizes, numbers), *body]))
        if self._lender is not None and (lent := [number for number in numbers if number != _NOT_LENT]):
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", map(self._lender.descriptor, lent))
            data = data[self._link.sendmsg([data], [rights], self._no_signal) :]
        if data:
            self._link.sendall(data, self._no_signal)
        self._turn = (self._turn + 1) % len(self._regions)

    def _receive_large(self, offset: int, count: int, pickle_size: int, descriptors: Sequence[int]) -> Any:
        listed = list(_ARRAY.iter_unpack(self._read(count * _ARRAY.size)))
        if len(descriptors) < sum(number != _NOT_LENT for _, number in listed):
            raise OSError(errno.EMFILE, "too many open files to receive a batch; raise `ulimit -n`")
        parts, lent = [], iter(descriptors)
        for size, number in [(pickle_size, _NOT_LENT), *listed]:
            if number != _NOT_LENT:
                parts.append(self.borrower.borrow(number, next(lent), size))
                continue
            parts.append(self._read(size, offset))
            if offset != _IN_SOCKET:
                offset += size
        return pickle.loads(parts[0], buffers=parts[1:])

    def _reserve(self, size: int) -> int:
        if len(self._regions[self._turn]) < size:
            # Untouched pages cost nothing, and doubling bounds what outgrown regions waste.
            start = max(region.stop for region in self._regions)
            self._regions[self._turn] = range(start, start + 2 * size)
        return self._regions[self._turn].start

    def _read(self, size: int, offset: int = _IN_SOCKET) -> memoryview:
        if offset != _IN_SOCKET and self._inbox is not None:
            return read_at(self._inbox.fileno(), offset, size)
        buffer = np.empty(size, np.uint8).data
        filled = 0
        while filled < size:
            if not (count := self._link.recv_into(buffer[filled:])):
                raise EOFError("the other end of the channel has closed")
            filled += count
        return buffer
