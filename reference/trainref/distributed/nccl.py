"""Moves arrays between GPUs with NCCL, on the compute stream, so that the host does not wait.

NCCL only carries bytes here, because its reductions do not add in rank order.
"""

import importlib
import socket
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from trainref.device import Array, cuda
from trainref.distributed.group import ProcessGroup


class Nccl:
    def __init__(self, library: Any, group: ProcessGroup, identity: bytes) -> None:
        self._cupy = cuda.gpu().xp
        self._library = library
        self._size = group.size
        self._gpu = self._cupy.cuda.Device()
        self._comm = library.NcclCommunicator(group.size, identity, group.rank)

    def all_to_all(self, rows: Array) -> Array:
        received = self._cupy.empty_like(rows)
        count, byte, stream = rows.nbytes // self._size, self._library.NCCL_UINT8, self._stream()
        self._library.groupStart()
        for peer in range(self._size):
            self._comm.send(rows.data.ptr + peer * count, count, byte, peer, stream)
            self._comm.recv(received.data.ptr + peer * count, count, byte, peer, stream)
        self._library.groupEnd()
        return received

    def all_gather(self, row: Array) -> Array:
        received = self._cupy.empty((self._size, *row.shape), row.dtype)
        self._comm.allGather(
            row.data.ptr, received.data.ptr, row.nbytes, self._library.NCCL_UINT8, self._stream()
        )
        return received

    def broadcast(self, array: Array) -> None:
        address = array.data.ptr
        self._comm.broadcast(address, address, array.nbytes, self._library.NCCL_UINT8, 0, self._stream())

    def mark(self) -> Callable[[], bool]:
        """Return a function by which any thread can see whether the GPU has done the calls so far."""
        event = self._cupy.cuda.Event(disable_timing=True)
        event.record(self._cupy.cuda.get_current_stream())

        def is_done() -> bool:
            try:
                self._gpu.use()  # or a new thread would start CUDA on GPU 0
                return bool(event.done)
            except RuntimeError:
                return True  # the rank gets CUDA's error itself, at its next call

        return is_done

    def _stream(self) -> int:
        return int(self._cupy.cuda.get_current_stream().ptr)


def connect_gpus(group: ProcessGroup, watched: Callable[[], AbstractContextManager[None]]) -> Nccl | None:
    """Return the link between the ranks' GPUs, or None if two ranks share one or a rank lacks NCCL."""
    with warnings.catch_warnings(action="ignore"):  # CuPy's own advice is for other ways to install it
        library = importlib.import_module("cupy.cuda.nccl")
    own_gpu = socket.gethostname(), cuda.gpu().xp.cuda.Device().pci_bus_id
    answers = group.all_gather_object("the choice of NCCL", (own_gpu, library.available))
    gpus, has_library = zip(*answers, strict=True)
    if len(set(gpus)) < group.size:
        return None
    if not all(has_library):
        warnings.warn(
            f"rank {has_library.index(False)} has no NCCL, so GPU arrays go through the host. "
            "Install nvidia-nccl-cu12 or nvidia-nccl-cu13.",
            stacklevel=1,
        )
        return None
    identity = group.broadcast_object("NCCL's start", library.get_unique_id() if group.rank == 0 else b"")
    with watched():
        return Nccl(library, group, identity)
