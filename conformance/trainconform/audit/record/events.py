"""Receives the events that the agent sends from inside the command's Python processes."""

import json
import os
import selectors
import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainconform.audit import agent
from trainconform.audit.agent import ranks

_STARTUP = Path(agent.__file__).with_name("startup")


class EventChannel:
    """It never blocks, since a sender may be paused by the recorder."""

    def __init__(self, folder: Path) -> None:
        self._folder = os.open(folder, os.O_RDONLY)
        self._address, self._listener = self.address_of("events"), self.listen("events")
        self._selector = selectors.EpollSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._unfinished: dict[socket.socket, bytes] = {}

    def address_of(self, name: str) -> str:
        """A socket's path must be short, and the scratch folder's need not be."""
        return f"/proc/{os.getpid()}/fd/{self._folder}/{name}"

    def listen(self, name: str) -> socket.socket:
        Path(self.address_of(name)).unlink(missing_ok=True)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(self.address_of(name))
        listener.listen(1024)
        return listener

    def add_to(self, environment: dict[str, str]) -> None:
        """Make each Python that starts in that environment load the agent."""
        paths = [str(_STARTUP), environment.get("PYTHONPATH")]
        environment |= {"PYTHONPATH": os.pathsep.join(filter(None, paths)), agent.CHANNEL: self._address}
        environment[ranks.INHERITED] = " ".join(ranks.settings(os.environ))

    def fileno(self) -> int:
        return self._selector.fileno()

    def receive(self) -> Iterator[tuple[str, int, Any]]:
        """All that has arrived, as (kind, pid, data)."""
        while ready := self._selector.select(0):
            for key, _ in ready:
                assert isinstance(key.fileobj, socket.socket)
                if key.fileobj is self._listener:
                    connection = self._listener.accept()[0]
                    self._selector.register(connection, selectors.EVENT_READ)
                    self._unfinished[connection] = b""
                else:
                    yield from self._read(key.fileobj)

    def _read(self, connection: socket.socket) -> Iterator[tuple[str, int, Any]]:
        data = b""
        with suppress(ConnectionError):
            data = connection.recv(1 << 20)
        if not data:
            self._drop(connection)
            return
        *lines, self._unfinished[connection] = (self._unfinished[connection] + data).split(b"\n")
        for line in lines:
            # A signal handler that raises can cut a line short.
            with suppress(ValueError):
                kind, pid, content = json.loads(line)
                yield kind, pid, content

    def _drop(self, connection: socket.socket) -> None:
        self._selector.unregister(connection)
        del self._unfinished[connection]
        connection.close()

    def close(self) -> None:
        for connection in list(self._unfinished):
            self._drop(connection)
        self._selector.close()
        self._listener.close()
        os.close(self._folder)
