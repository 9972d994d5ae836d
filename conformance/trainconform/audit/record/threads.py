"""Looks at one thread of the command, and signals it."""

import ctypes
import re
from pathlib import Path


def status_of(thread: int) -> dict[str, str]:
    return dict(re.findall(r"(\w+):\s+(\S+)", Path(f"/proc/{thread}/status").read_text(errors="replace")))


def signal_thread(thread: int, number: int) -> None:
    """A thread that the recorder holds in a call gets the signal before its next instruction."""
    if tgkill := getattr(ctypes.CDLL(None), "tgkill", None):
        tgkill(int(status_of(thread)["Tgid"]), thread, number)
