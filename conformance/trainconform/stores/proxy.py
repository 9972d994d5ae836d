"""The endpoint that jobs are given. It takes their requests one at a time, and fails the chosen ones."""

import socket
import threading
import traceback
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import psutil

from trainconform.stores.bucket import Bucket
from trainconform.stores.effects import Exchange
from trainconform.stores.faults import Failure, Fault, Request
from trainconform.stores.messages import Message, Reply, read_message
from trainconform.stores.recorder import StoreRecorder
from trainconform.stores.servers import LOOPBACK

_ERRORS = {
    Failure.INTERNAL_ERROR: "We encountered an internal error. Please try again.",
    Failure.SLOW_DOWN: "Please reduce your request rate.",
    Failure.DENIED: "Access Denied",
    Failure.NO_SUCH_BUCKET: "The specified bucket does not exist",
}


class Proxy(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, bucket: Bucket, spool: Path) -> None:
        super().__init__((LOOPBACK, 0), _Handler)
        self.bucket, self.spool = bucket, spool
        self.lock = threading.Lock()
        """Guards the bucket, and all that follows."""
        self.recorder: StoreRecorder | None = None
        self.fault: Fault | None = None
        self.page_size: int | None = None
        self.victim: psutil.Process | None = None
        """It is killed at the first hold."""
        self.held: list[Request] = []
        self._released = threading.Event()

    def release(self) -> None:
        """It needs no lock, which a request may hold while it waits for the caller."""
        released, self._released, self.held = self._released, threading.Event(), []
        released.set()

    def answer(self, message: Message, client: socket.socket, port: int) -> tuple[Request, Reply | None]:
        with self.lock:
            # A request of a killed job must not land in the next one's bucket.
            request, recorder = Request(message.api, message.method, message.key), self.recorder
            if _has_hung_up(client):
                return request, None
            request = recorder.add_request(message, port) if recorder else request
            try:
                exchange = Exchange(self.bucket, recorder, message, request, self.page_size)
                return request, self._answer(exchange, client)
            except Exception as error:
                # The job must not be blamed for it.
                traceback.print_exc()
                if recorder:
                    recorder.history.blind_spots.append(f"the proxy failed on `{request}`: {error!r}")
                return request, Reply.error(400, "InvalidRequest", f"trainconform's proxy failed: {error!r}")
            finally:
                if recorder:
                    recorder.tell(request, None)

    def _answer(self, exchange: Exchange, client: socket.socket) -> Reply | None:
        request, released = exchange.request, self._released
        failure = self.recorder.tell(request, request) if self.recorder else None
        failure = request.failure = self.fault(request) if self.fault else failure
        if failure in _ERRORS or failure == Failure.DROPPED:
            if request.changes:
                exchange.record([], str(failure))
            status, _, code = failure.partition(" ")
            return Reply.error(int(status), code, _ERRORS[failure]) if failure in _ERRORS else None
        if failure == Failure.HOLD:
            if not self._hold(request, released) or _has_hung_up(client):
                return None
            exchange.recorder = self.recorder
        reply = exchange.answer()
        if reply.status == 500:
            raise RuntimeError("the server answers with 500")
        if failure == Failure.HOLD_REPLY and not self._hold(request, released):
            return None
        return None if failure == Failure.LOST_REPLY else reply

    def _hold(self, request: Request, released: threading.Event) -> bool:
        """Whether the job has survived it."""
        if self.victim:
            with suppress(psutil.NoSuchProcess):
                self.victim.kill()
            return False
        self.held += [] if released.is_set() else [request]
        self.lock.release()
        released.wait()
        return self.lock.acquire()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A killed job resets its connections."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Proxy

    def _serve(self) -> None:
        spool = self.server.spool / str(threading.get_ident())
        headers = {name.lower(): value for name, value in self.headers.items()}
        try:
            message = read_message(self.command, self.path, headers, self.rfile, spool)
        except ValueError as error:
            self.close_connection = True
            self._send(Reply.error(400, "IncompleteBody", str(error)))
        else:
            request, reply = self.server.answer(message, self.connection, self.client_address[1])
            is_cut = request.failure == Failure.CUT_DOWNLOAD
            self.close_connection |= is_cut or not reply
            if reply:
                request.status = reply.status
                self._send(reply, is_cut)
        finally:
            spool.unlink(missing_ok=True)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve  # noqa: N815

    def _send(self, reply: Reply, is_cut: bool = False) -> None:
        headers = {"content-length": str(len(reply.body))} | reply.headers
        self.send_response(reply.status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        left = int(headers["content-length"]) // (2 if is_cut else 1)
        for chunk in reply.chunks() if self.command != "HEAD" else ():
            left -= self.wfile.write(chunk[:left])

    def log_message(self, format: str, *args: Any) -> None:
        """A request's line may hold a signature."""


def _has_hung_up(client: socket.socket) -> bool:
    try:
        return not client.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
