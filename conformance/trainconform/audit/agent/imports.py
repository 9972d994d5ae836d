"""Reports what the job imports, so that a fork server can import the same libraries in the same order."""

from __future__ import annotations

import os
import sys

from . import CHANNEL
from .channel import send
from .ranks import rank_in

REPORT = "TRAINCONFORM_REPORT_IMPORTS"
RANKS_REPORT = "-report"
"""Ranks report if the socket has a sibling with this suffix. A job may save its variables."""


class _ImportWatcher:
    """A finder that finds nothing."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._environment = dict(os.environ)
        self._pending: tuple[str, dict[str, str]] | None = None

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        pending, self._pending = self._pending, None
        if os.getpid() != self._pid:
            return
        # Not every search is an import: libraries use `find_spec` to see what is installed.
        if pending and pending[0] in sys.modules:
            send("import", [pending[0], origin_of(pending[0]), pending[1]])
        changes = {}
        if path is None:
            # A script may set variables that a library reads as it is imported.
            changes = {key: value for key, value in os.environ.items() if self._environment.get(key) != value}
        self._pending = name, changes


def origin_of(name: str) -> str:
    """The file of a top-level module that has been imported, or ""."""
    if "." in name:
        return ""
    try:
        # Not `getattr`, which would make a lazy module load itself.
        origin = object.__getattribute__(sys.modules[name], "__dict__").get("__file__")
    except (KeyError, AttributeError):
        return ""
    return os.path.realpath(origin) if isinstance(origin, str) else ""


def report_if_asked() -> None:
    """The command's first Python reports, and so does each that a launcher starts as a rank."""
    is_asked, command = os.environ.pop(REPORT, None), getattr(sys, "orig_argv", [])
    if (rank := rank_in()) is not None and os.access(os.environ[CHANNEL] + RANKS_REPORT, os.F_OK):
        send("rank", [rank, command and [sys.executable, *command[1:]], dict(os.environ)])
    elif is_asked:
        send("python", command)
    else:
        return
    sys.meta_path.insert(0, _ImportWatcher())
