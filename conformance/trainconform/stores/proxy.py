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
}


class Proxy(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, bucket: Bucket, spool: Path) -> None:
        super().__init__((LOOPBACK, 0), _Handler)
        self.bucket, self.spool = bucket, spool
        self.lock = threading.Condition()
        """Guards the bucket, and all that follows."""
        self.recorder: StoreRecorder | None = None
        self.fault: Fault | None = None
        self.page_size: int | None = None
        self.victim: psutil.Process | None = None
        """It is killed at the first hold."""
        self.held: list[Request] = []

    def release(self) -> None:
        self.held = []
        self.lock.notify_all()

    def answer(self, message: Message, client: socket.socket) -> tuple[Request, Reply | None]:
        with self.lock:
            recorder = self.recorder
            request = recorder.add_request(message) if recorder else Request(message.api, message.method, "")
            try:
                return request, self._answer(
                    Exchange(self.bucket, recorder, message, request, self.page_size), client
                )
            except Exception as error:
                # The job must not be blamed for it.
                traceback.print_exc()
                if recorder:
                    recorder.history.blind_spots.append(f"the proxy failed on `{request}`: {error!r}")
                return request, Reply.error(400, "InvalidRequest", f"trainconform's proxy failed: {error!r}")

    def _answer(self, exchange: Exchange, client: socket.socket) -> Reply | None:
        request = exchange.request
        # A request of a killed job must not land in the next one's bucket.
        if _has_hung_up(client):
            return None
        failure = request.failure = self.fault(request) if self.fault else None
        if failure in _ERRORS or failure == Failure.DROPPED:
            if request.changes:
                exchange.record([], str(failure))
            status, _, code = failure.partition(" ")
            return Reply.error(int(status), code, _ERRORS[failure]) if failure in _ERRORS else None
        if failure == Failure.HOLD:
            if not self._hold(request) or _has_hung_up(client):
                return None
            exchange.recorder = self.recorder
        reply = exchange.answer()
        if reply.status == 500:
            raise RuntimeError("the server answers with 500")
        is_lost = failure == Failure.LOST_REPLY or (failure == Failure.HOLD_REPLY and not self._hold(request))
        return None if is_lost else reply

    def _hold(self, request: Request) -> bool:
        """Whether the job has survived it."""
        if self.victim:
            with suppress(psutil.NoSuchProcess):
                self.victim.kill()
            return False
        (held := self.held).append(request)
        return self.lock.wait_for(lambda: self.held is not held)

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
            request, reply = self.server.answer(message, self.connection)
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
