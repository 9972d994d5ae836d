"""Starts the store's process, and talks to it."""

import os
import pickle
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any

import psutil

from trainconform.errors import UsageError
from trainconform.faults.state import FolderState
from trainconform.stores.environment import isolated
from trainconform.stores.faults import Fault, Request, StoreRecording
from trainconform.stores.servers import LOOPBACK, require_store

_PROGRAM = """
import pickle, socket, sys
sys.path[:], kind, folder, listener, owner = pickle.load(sys.stdin.buffer)
from trainconform.stores.service import main
main(kind, folder, socket.socket(fileno=listener), owner)
"""


@dataclass(frozen=True)
class Store:
    """A running store with one bucket. It can be pickled, and any process may use it."""

    kind: str
    description: str
    """The server and its version."""
    endpoint: str
    _address: str
    _empty: Path
    _pid: int

    def environment(self, base: Mapping[str, str]) -> dict[str, str]:
        """A job's whole environment: `base` without the user's clouds, and with this store."""
        return isolated(base, self.endpoint, self._empty)

    def enter(self) -> None:
        """Give this process that environment."""
        wanted = self.environment(os.environ)
        for name in os.environ.keys() - wanted.keys():
            del os.environ[name]
        os.environ.update(wanted)

    def processes(self) -> list[psutil.Process]:
        service = psutil.Process(self._pid)
        return [service, *service.children(recursive=True)]

    def mirror(self, folder: Path) -> None:
        """Empty the bucket. From now on, each request that changes it is applied to that folder."""
        self._ask("mirror", folder.absolute())

    def url_of(self, path: Path) -> str:
        url: str = self._ask("url_of", path.absolute())
        return url

    def sync(self, within: Path | None = None) -> None:
        """Make the bucket match the folder, or only that subfolder."""
        self._ask("sync", within and within.absolute())

    def uploads(self, within: Path | None = None) -> list[str]:
        """The keys of the uploads that the server has open."""
        keys: list[str] = self._ask("uploads", within and within.absolute())
        return keys

    def record(
        self,
        root: Path,
        fault: Fault | None = None,
        page_size: int | None = None,
        start: FolderState | None = None,
        blocks: Path | None = None,
    ) -> None:
        """Sync that subfolder, which holds `start`, and record it. `blocks` is a `ContentStore`'s folder."""
        self._ask("record", root.absolute(), fault, page_size, start, blocks)

    def follow(self) -> Connection:
        """It brings each request with each of its events, and the job waits until that is answered.

        The events are the request itself, to be answered with a failure or None; its operations and the names
        that it reads; and None at its end. Close it before any other call but `release`.
        """
        return self._send("follow", ())[0]

    def mark(self) -> int:
        """The index of the latest operation."""
        index: int = self._ask("mark")
        return index

    def inject(self, fault: Fault | None) -> None:
        self._ask("inject", fault)

    def held(self) -> Request | None:
        request: Request | None = self._ask("held")
        return request

    def release(self) -> None:
        """Let the held requests go on."""
        self._ask("release")

    def kill_at_hold(self, pid: int) -> None:
        """In this recording, a hold sends SIGKILL to that process, which the store's owner has started."""
        self._ask("kill_at_hold", pid)

    def stop(self) -> StoreRecording:
        """End the recording, and check it against the server's listing."""
        recording: StoreRecording = self._ask("stop")
        return recording

    def _ask(self, name: str, *arguments: object) -> Any:
        connection, answer = self._send(name, arguments)
        connection.close()
        return answer

    def _send(self, name: str, arguments: tuple[object, ...]) -> tuple[Connection, Any]:
        with ExitStack() as unless_answered:
            connection = unless_answered.enter_context(Client(self._address, "AF_UNIX"))
            connection.send((name, arguments))
            if isinstance(answer := connection.recv(), Exception):
                raise answer
            unless_answered.pop_all()
        return connection, answer


@contextmanager
def running_store(kind: str) -> Iterator[Store]:
    require_store(kind)
    with ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix="trainconform-store-"))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        (empty := folder / "empty").mkdir()
        # A socket's path must be short, and the temporary folder's need not be.
        stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        address = f"/proc/{os.getpid()}/fd/{descriptor}/control"
        log = stack.enter_context(tempfile.TemporaryFile())
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address)
            listener.listen(128)
            process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM],
                cwd=folder,
                env=isolated(os.environ, f"http://{LOOPBACK}:0", empty) | {"TMPDIR": str(folder)},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
            stack.callback(process.wait)
            stack.callback(process.terminate)
            assert process.stdin is not None
            with process.stdin:
                paths = [str(Path(each).absolute()) for each in sys.path]
                pickle.dump((paths, kind, folder, listener.fileno(), os.getpid()), process.stdin)
        store = Store(kind, "", "", address, empty, process.pid)
        try:
            description, port = store._ask("describe")
        except (OSError, EOFError):
            log.seek(0)
            printed = log.read().decode(errors="replace").strip().splitlines()[-5:]
            raise UsageError("\n".join([f"the store {kind} cannot start:", *printed])) from None
        yield replace(store, description=description, endpoint=f"http://{LOOPBACK}:{port}")
