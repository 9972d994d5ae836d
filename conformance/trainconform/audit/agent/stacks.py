"""Lets the audit ask a thread for its Python stack, with a signal."""

from __future__ import annotations

import faulthandler
import os

SIGNAL = 61
"""A real-time signal, which no training library uses."""
FILE = "trainconform-stacks"
"""The name of the memory file that takes the stacks. The audit finds it in /proc."""
_CLOSE_ON_EXEC = 1


def install() -> None:
    """faulthandler answers at once and without the GIL, so also in a thread or inside native code."""
    # Some sandboxes refuse memfd_create.
    try:
        faulthandler.register(SIGNAL, _memory_file(), all_threads=False)
    except (AttributeError, ImportError, OSError, ValueError):
        return


def _memory_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create(FILE)
    # conda's Python is built against an older C library than the one that it runs on.
    import ctypes

    return int(ctypes.CDLL(None).memfd_create(FILE.encode(), _CLOSE_ON_EXEC))
