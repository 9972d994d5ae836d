"""Lets the audit hold a thread back just before a file operation.

strace cannot pause one rank and let the others run. So the thread first announces the operation, with a
system call that fails and changes nothing. It then waits for as long as a file with its id exists.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from typing import Any

MARK = ".trainconform-will-"
"""An announcement is a `readlink` of the path, followed by this and a verb."""

# For each audit event: the verb, and where its arguments have the path and the folder's descriptor.
_EVENTS = {
    "open": ("open", 0, None),
    "os.mkdir": ("make", 0, 2),
    "os.rename": ("rename to", 1, 3),
    "os.link": ("link", 1, 3),
    "os.symlink": ("link", 1, 2),
    "os.remove": ("delete", 0, 1),
    "os.rmdir": ("delete", 0, 1),
}


def hook_for(gates: str) -> Any:
    """For `sys.addaudithook`. `gates` is the start of those files' paths."""

    def announce(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS or (event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            return
        verb, path, folder = _EVENTS[event]
        descriptor = arguments[folder] if folder and arguments[folder] >= 0 else None
        with contextlib.suppress(OSError, TypeError, ValueError):
            os.readlink(os.fsdecode(arguments[path]).rstrip("/") + MARK + verb, dir_fd=descriptor)
        while os.access(f"{gates}{threading.get_native_id()}", os.F_OK):
            time.sleep(0.01)

    return announce
