"""Sends events to the audit. A socket, because a write to a file would be recorded, and hit by faults."""

from __future__ import annotations

import _socket
import _thread
import json
import os
from typing import Any

from . import CHANNEL

_address = os.environ.get(CHANNEL, "")
_connection: _socket.socket | None = None
_lock = _thread.RLock()


def send(kind: str, data: Any) -> None:
    """`data` must be JSON-serializable. A failure to send never reaches the job."""
    global _connection
    line = json.dumps([kind, os.getpid(), data]).encode() + b"\n"
    with _lock:
        try:
            if _connection is None:
                _connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
                _connection.settimeout(None)
                _connection.connect(_address)
            _connection.sendall(line, _socket.MSG_NOSIGNAL)
        except OSError:
            pass


def disconnect() -> None:
    """The next event opens a new connection."""
    global _connection, _lock
    if _connection is not None:
        _connection.close()
    _connection, _lock = None, _thread.RLock()


os.register_at_fork(after_in_child=disconnect)
