"""Loaded by each Python that a recorded command starts, where strace is missing. It may be any Python 3.8+.

It waits for the recorder before each file operation in the folder, just after an open, and around each
function whose name suggests a save, since native code raises no audit event.
"""

from __future__ import annotations

import _socket
import ctypes
import importlib
import os
import re
import signal
import sys
import threading
from types import FrameType
from typing import Any

_CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "os.symlink", "os.truncate"}
_SAVING = re.compile("save|dump|checkpoint|serializ|^close$")
_address = _root = ""
_is_saving: dict[str, bool] = {}


def _wait_for_the_recorder(read: str = "") -> None:
    connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    try:
        connection.connect(_address)
        connection.send(os.fsencode(f"{os.getpid()} {read}"))
        if connection.recv(16) == b"fatal":
            # Python ignores this signal, and lets only its main thread change that.
            ctypes.CDLL(None).signal(signal.SIGXFSZ, None)
    except OSError:
        pass
    finally:
        connection.close()


def _on_audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _CHANGES:
        _wait_for_the_recorder()
    elif event == "open" and not isinstance(arguments[0], int):
        spelled = os.path.abspath(os.fsdecode(arguments[0]))  # noqa: PTH100
        if (path := os.path.realpath(spelled)).startswith(_root):
            spelled = spelled if spelled.startswith(_root) else path
            _wait_for_the_recorder("" if arguments[2] & (os.O_WRONLY | os.O_TRUNC) else spelled)
            if arguments[2] & (os.O_WRONLY | os.O_RDWR):
                sys.setprofile(_after_open)


def _after_open(frame: FrameType, event: str, _: object) -> None:
    if frame.f_code is not _on_audit.__code__:
        sys.setprofile(None)
        _wait_for_the_recorder()


def _on_call(frame: FrameType, event: str, _: object) -> Any:
    name = frame.f_code.co_name
    if name not in _is_saving:
        _is_saving[name] = bool(_SAVING.search(name))
    if not _is_saving[name]:
        return None
    frame.f_trace_lines = False
    _wait_for_the_recorder()
    return _on_call


def _load_shadowed_sitecustomize() -> None:
    sys.path[:] = [folder for folder in sys.path if folder != __file__.rpartition("/")[0]]
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError:
        sys.modules[__name__] = ours


def install(address: str, root: str) -> None:
    global _address, _root
    _address, _root = address, root
    _wait_for_the_recorder()
    sys.addaudithook(_on_audit)
    sys.settrace(_on_call)
    threading.settrace(_on_call)


if __name__ == "sitecustomize":
    _load_shadowed_sitecustomize()
    install(*os.environ["TRAINCONFORM_RECORDER"].split("\n", 1))
