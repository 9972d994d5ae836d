"""The process that runs the server and the proxy, and does what a `Store` asks.

It lives in its own session, out of reach of Ctrl-C, and cleans up when its owner ends, even by SIGKILL.
"""

import os
import shutil
import signal
import socket
import threading
from contextlib import nullcontext, suppress
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from trainconform.errors import UsageError
from trainconform.faults.state import FolderState, is_under
from trainconform.harness.waiting import TICK, wait_until
from trainconform.stores.bucket import Bucket
from trainconform.stores.faults import Fault, Request, StoreRecording
from trainconform.stores.messages import BUCKET, Message
from trainconform.stores.mirror import Mirror
from trainconform.stores.proxy import Proxy
from trainconform.stores.recorder import StoreRecorder
from trainconform.stores.servers import Server, end_servers, start_server
from trainconform.stores.upstream import Upstream

_START_SECONDS = 60


class Service:
    """Each public method is one of `Store`'s, and runs with the proxy's lock held."""

    def __init__(self, server: Server, folder: Path, owner: psutil.Process) -> None:
        self._server, self._owner, upstream = server, owner, Upstream(server.port)
        if not wait_until(lambda: server.is_listening() and _takes_writes(upstream), _START_SECONDS):
            raise UsageError(f"{server.description} did not take a write within {_START_SECONDS} s")
        (spool := folder / "spool").mkdir()
        self._bucket = Bucket(upstream, Mirror(folder / "mirror"))
        self._proxy = Proxy(self._bucket, spool)
        threading.Thread(target=self._proxy.serve_forever, daemon=True).start()

    def serve(self, connection: Connection) -> None:
        with suppress(EOFError, OSError):
            try:
                name, arguments = connection.recv()
                with nullcontext() if name == "release" else self._proxy.lock:
                    if name == "follow":
                        self._recorder.follower = connection
                    connection.send(None if name == "follow" else getattr(self, name)(*arguments))
            except Exception as error:
                connection.send(error)

    def describe(self) -> tuple[str, int]:
        return self._server.description, self._proxy.server_port

    def mirror(self, folder: Path) -> None:
        self._end_recording()
        self._bucket.move_to(folder.resolve())

    def url_of(self, path: Path) -> str:
        return f"s3://{BUCKET}/{self._name_of(path)}".removesuffix("/.")

    def sync(self, within: Path | None) -> None:
        self._bucket.mirror.home = self._name_of(within)
        self._bucket.sync(self._bucket.mirror.home)

    def uploads(self, within: Path | None) -> list[str]:
        name = self._name_of(within)
        return sorted(key for key in self._bucket.upstream.uploads().values() if is_under(key, name))

    def record(
        self,
        root: Path,
        fault: Fault | None,
        page_size: int | None,
        start: FolderState | None,
        blocks: Path | None,
    ) -> None:
        self._end_recording()
        self.sync(root)
        self._proxy.recorder = StoreRecorder(self._bucket.mirror.folder, self._name_of(root), start, blocks)
        self._proxy.fault, self._proxy.page_size = fault, page_size

    def mark(self) -> int:
        return len(self._recorder.history.operations) - 1

    def inject(self, fault: Fault | None) -> None:
        self._proxy.fault = fault

    def held(self) -> Request | None:
        return next(iter(self._proxy.held), None)

    def release(self) -> None:
        self._proxy.release()

    def kill_at_hold(self, pid: int) -> None:
        if self._owner not in (victim := psutil.Process(pid)).parents():
            raise ValueError(f"the store's owner did not start process {pid}")
        self._proxy.victim = victim

    def stop(self) -> StoreRecording:
        recorder = self._recorder
        self._end_recording()
        return recorder.finish(self._bucket.differences(recorder.home))

    @property
    def _recorder(self) -> StoreRecorder:
        if self._proxy.recorder is None:
            raise RuntimeError("the store is not recording")
        return self._proxy.recorder

    def _end_recording(self) -> None:
        proxy = self._proxy
        proxy.recorder = proxy.fault = proxy.page_size = proxy.victim = None
        proxy.release()

    def _name_of(self, path: Path | None) -> str:
        return str(path.resolve().relative_to(self._bucket.mirror.folder)) if path else "."


def _takes_writes(upstream: Upstream) -> bool:
    """SeaweedFS listens before it has a volume."""
    upstream.send(Message("PUT"))
    is_written = not upstream.send(Message("PUT", "ready", body=b"ready")).problem
    return is_written and not upstream.send(Message("DELETE", "ready")).problem


def main(kind: str, folder: Path, listener: socket.socket, owner_pid: int) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        service = Service(start_server(kind, folder), folder, psutil.Process(owner_pid))
        listener.settimeout(4 * TICK)
        while os.getppid() == owner_pid:
            with suppress(TimeoutError):
                connection = Connection(listener.accept()[0].detach())
                threading.Thread(target=service.serve, args=[connection], daemon=True).start()
    except KeyboardInterrupt:
        pass
    except Exception as error:
        print(error if isinstance(error, UsageError) else repr(error), flush=True)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        end_servers()
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)
