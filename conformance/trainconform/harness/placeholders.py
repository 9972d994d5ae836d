"""Lets a fork, which has imported the framework already, be a process that a launcher has started (Linux).

The launcher starts a small script in its place. That hands its arguments, its environment and its open files
to a fork, and then ends as the fork does. If either is killed, so is the other.
"""

import ctypes
import fcntl
import marshal
import os
import signal
import socket
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from trainconform.harness import processes

_SOCKET = "forks"
_MAX_MESSAGE_BYTES, _MAX_DESCRIPTORS = 1 << 20, 250

SCRIPT = f"""\
import _socket as socket, marshal, os, sys

open({{started!r}}, "a").close()
os.chdir({{folder!r}})
numbers = [int(name) for name in os.listdir("/proc/self/fd") if os.path.exists("/proc/self/fd/" + name)]
fork = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
fork.connect({_SOCKET!r})
rights = b"".join(number.to_bytes(4, sys.byteorder) for number in numbers)
message = marshal.dumps((numbers, sys.argv, dict(os.environ)))
fork.sendmsg([message], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)])
status = fork.recv(16)
fork.recv(1)
os._exit(int(status)) if status else os.kill(os.getpid(), {signal.SIGKILL:d})
"""


def start_forks(count: int, run: Callable[[], int]) -> None:
    """Each waits for one placeholder, and then calls `run` for its exit status."""
    with _listen() as listener:
        for _ in range(count):
            processes.Fork(lambda: _take_a_place(listener, listener.accept()[0], run))


def fork_on_demand(run: Callable[[], int]) -> None:
    """The same for any number of placeholders, each of which gets a fork of this process as it is now."""

    def serve() -> None:
        while True:
            with listener.accept()[0] as connection:
                processes.Fork(partial(_take_a_place, listener, connection, run))

    with _listen() as listener:
        processes.Fork(serve)


def _listen() -> socket.socket:
    Path(_SOCKET).unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(_SOCKET)
    listener.listen()
    return listener


def _take_a_place(listener: socket.socket, connection: socket.socket, run: Callable[[], int]) -> None:
    with listener, connection:
        message, received, *_ = socket.recv_fds(connection, _MAX_MESSAGE_BYTES, _MAX_DESCRIPTORS)
        numbers, sys.argv[:], environment = marshal.loads(message)
        # A launcher names descriptors by number, so ours move out of the way first.
        ours = [connection.fileno(), *received]
        placeholder, *moved = (fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, max(numbers) + 1) for each in ours)
    for each in received:
        os.close(each)
    for source, number in zip(moved, numbers, strict=True):
        os.dup2(source, number)
        os.close(source)
    os.environ.clear()
    os.environ.update(environment)
    # The placeholder sends nothing more, so its socket turns readable only when it dies.
    fcntl.fcntl(placeholder, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(placeholder, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(placeholder, fcntl.F_SETFL, os.O_ASYNC)
    status = run()
    os.write(placeholder, str(status).encode())
    _exit_through_native_handlers(status)


def _exit_through_native_handlers(status: int) -> None:
    """Unlike `os._exit`, this runs handlers such as MPI_Finalize. Like it, it frees no module."""
    # That would write to most pages of the framework, and so copy them from the server.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(dict(sys.modules)))
    sys.modules.clear()
    ctypes.pythonapi.Py_Exit(status)
