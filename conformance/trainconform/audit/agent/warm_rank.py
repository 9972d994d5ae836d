"""Warm starts for the ranks that a launcher starts.

The launcher starts Python as it always does. Before it imports anything, that process hands its arguments,
variables and open files to a fork of this rank's fork server. It stays as a proxy: it passes signals on, and
ends as the fork does. Each rank has its own server, since libraries read the rank as they are imported.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import select
import signal
import socket
import sys
from typing import Any

from . import WARM_RANKS, channel
from .ranks import rank_in

MPI = "mpi4py.MPI"
"""Importing it joins the job, so only the run itself can. Lightning does wherever it is installed."""
# A launcher passes descriptors by number, so a server keeps these free.
_RESERVED = 128
_FORWARDED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


def hand_over() -> None:
    """In a new process. It returns only if no fork takes its place."""
    if (rank := rank_in()) is None:
        return
    address, descriptors = f"{os.environ.pop(WARM_RANKS)}{rank}", _inherited_descriptors()
    if max(descriptors, default=0) >= _RESERVED:
        return
    start = {
        "command": [sys.executable, *getattr(sys, "orig_argv", [])[1:]],
        "environment": dict(os.environ),
        "cwd": os.getcwd(),  # noqa: PTH109
        "cores": sorted(os.sched_getaffinity(0)),
        "descriptors": descriptors,
    }
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile() as answers:
        try:
            connection.connect(address)
            socket.send_fds(connection, [b"\n"], descriptors)
            connection.sendall(json.dumps(start).encode() + b"\n")
            pid = int(answers.readline())
        except (OSError, ValueError):
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            return
        channel.send("proxy", None)
        for descriptor in descriptors:
            os.close(descriptor)
        for number in _FORWARDED:
            signal.signal(number, lambda received, _: _pass_on(received, pid))
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        _end_with(int(answers.readline() or -signal.SIGKILL))


def _inherited_descriptors() -> list[int]:
    found = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
        with contextlib.suppress(OSError):
            found += [descriptor] * os.get_inheritable(descriptor)
    return found


def _pass_on(number: int, pid: int) -> None:
    """A launcher that gives each rank a process group signals the whole group."""
    with contextlib.suppress(OSError):
        (os.killpg if os.getpgrp() == os.getpid() else os.kill)(pid, number)


def _end_with(status: int) -> None:
    if status < 0:
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


class JoinsTheJob(BaseException):
    """No Exception, or a library would conclude that MPI is not installed."""


class RankServer:
    """Create it before the server opens a file or imports a library."""

    def __init__(self) -> None:
        self._environment = dict(os.environ)
        self._command = [sys.executable, *sys.orig_argv[1:]]
        self._reserved = [os.open(os.devnull, os.O_RDONLY)]
        while self._reserved[-1] < _RESERVED:
            self._reserved.append(os.dup(self._reserved[0]))
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == MPI:
            raise JoinsTheJob

    def take_over(self, listener: int) -> None:
        """In the server's fork, which waits for the rank's process. It returns in a further fork."""
        sys.meta_path.remove(self)
        connection, start, descriptors = self._accept(listener)
        # If a signal ended this process, nothing would connect the rank to its launcher.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)
        if (pid := os.fork()) == 0:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            connection.close()
            os.setsid()
            self._become(start, descriptors)
            return
        try:
            for descriptor in descriptors:
                os.close(descriptor)
            channel.send("proxy", None)
            connection.sendall(b"%d\n" % pid)
            connection.sendall(b"%d\n" % _status_of(pid, connection))
        finally:
            os._exit(0)

    def _accept(self, descriptor: int) -> tuple[socket.socket, dict[str, Any], list[int]]:
        """A rank may run other Python programs first. They, and any later ones, start as usual."""
        with socket.socket(fileno=descriptor) as listener:
            while True:
                connection = listener.accept()[0]
                descriptors = socket.recv_fds(connection, 1, _RESERVED)[1]
                with connection.makefile() as file:
                    start = json.loads(file.readline() or "{}")
                if start.get("command", [])[: len(self._command)] == self._command:
                    return connection, start, descriptors
                for each in (*descriptors, connection.detach()):
                    os.close(each)

    def _become(self, start: dict[str, Any], received: list[int]) -> None:
        moved = [fcntl.fcntl(each, fcntl.F_DUPFD, _RESERVED) for each in received]
        for each in (*received, *self._reserved):
            os.close(each)
        for each, number in zip(moved, start["descriptors"]):  # noqa: B905
            os.dup2(each, number)
            os.close(each)
        from_imports = {
            key: value for key, value in os.environ.items() if self._environment.get(key) != value
        }
        os.environ.clear()
        os.environ.update(start["environment"] | from_imports)
        os.chdir(start["cwd"])
        os.sched_setaffinity(0, start["cores"])
        added = start["command"][len(self._command) :]
        sys.argv += added
        sys.orig_argv += added


def _status_of(pid: int, connection: socket.socket) -> int:
    """The proxy hangs up only if it gets SIGKILL, which it cannot pass on."""
    reader, writer = os.pipe()
    signal.signal(signal.SIGCHLD, lambda *_: os.write(writer, b"!"))
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        if reader in select.select([reader, connection.fileno()], [], [], 1)[0]:
            os.read(reader, 1)
        elif select.select([connection], [], [], 0)[0]:
            os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(ended[1])
