"""Imports obstore, also in a forked process.

obstore has one runtime for the life of a process. A fork inherits it without its threads, and would wait
for ever at its first request. So a fork loads a second copy of the extension, which starts its own.
"""

import importlib
import importlib.util
import os
import shutil
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

_EXTENSION = "obstore._obstore"

_lock = threading.Lock()
_used_in: int | None = None  # the process that has started the runtime
_inherited: list[object] = []  # never freed, since that could wait on a lock that a lost thread holds


def obstore() -> Any:
    global _used_in
    with _lock:
        if _used_in not in (None, os.getpid()):
            _load_second_copy()
        _used_in = None
        for name in ("obstore", "obstore.store"):
            required(name)
        _used_in = os.getpid()
        return sys.modules["obstore"]


def required(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(
            f"URLs need {name.partition('.')[0]}, which is missing ({error}). "
            'In a clone of trainconform, run: pip install ".[s3]"'
        ) from error


def _load_second_copy() -> None:
    original = Path(sys.modules[_EXTENSION].__file__ or "")
    names = [name for name in sys.modules if name.partition(".")[0] == "obstore"]
    _inherited.extend(sys.modules.pop(name) for name in names)
    with tempfile.TemporaryDirectory(prefix="trainref-") as folder:
        spec = importlib.util.spec_from_file_location(_EXTENSION, shutil.copy(original, folder))
        assert spec is not None and spec.loader is not None
        module = sys.modules[_EXTENSION] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    module.__file__ = str(original)  # for a fork of this fork


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)
