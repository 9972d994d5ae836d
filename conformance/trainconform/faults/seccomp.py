"""Holds a command in each call of one kind of sync, until we let the call run or give it an error.

See seccomp_unotify(2). Unlike strace, it can choose a call by what it is made on, in any thread or child.
"""

import ctypes
import errno
import fcntl
import functools
import os
import platform
import re
import struct
import subprocess
from dataclasses import dataclass

_MACHINES = {
    "x86_64": {"arch": 0xC000003E, "seccomp": 317, "fsync": 74, "fdatasync": 75, "msync": 26, "syncfs": 306},
    "aarch64": {
        "arch": 0xC00000B7,
        "seccomp": 277,
        "fsync": 82,
        "fdatasync": 83,
        "msync": 227,
        "syncfs": 267,
    },
}
# The first that can let a held call run.
_OLDEST_KERNEL = (5, 5)
_PR_SET_NO_NEW_PRIVS, _SET_MODE_FILTER, _NEW_LISTENER, _CONTINUE, _MS_SYNC = 38, 1, 8, 1, 4
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_OFFSET_OF_NUMBER, _OFFSET_OF_ARCH = 0, 4
_NOTIFY, _ALLOW = 0x7FC00000, 0x7FFF0000
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_INSTRUCTION, _REQUEST, _RESPONSE = struct.Struct("HBBI"), struct.Struct("QI20x6Q"), struct.Struct("QqiI")


@dataclass(frozen=True)
class HeldCall:
    id: int
    thread: int
    text: str
    """Its arguments, as strace would print them."""


def hold(call: str) -> int:
    """Applies to this process and all that it starts. Returns the listener, which only we should keep."""
    numbers, libc = _MACHINES[platform.machine()], ctypes.CDLL(None, use_errno=True)
    instructions = [
        (_LOAD, 0, 0, _OFFSET_OF_ARCH),
        (_JUMP_IF_EQUAL, 0, 3, numbers["arch"]),
        (_LOAD, 0, 0, _OFFSET_OF_NUMBER),
        (_JUMP_IF_EQUAL, 0, 1, numbers[call]),
        (_RETURN, 0, 0, _NOTIFY),
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(_INSTRUCTION.pack(*each) for each in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    libc.prctl(*map(ctypes.c_ulong, (_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)))
    arguments = map(ctypes.c_long, (numbers["seccomp"], _SET_MODE_FILTER, _NEW_LISTENER))
    if (listener := int(libc.syscall(*arguments, program))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return listener


def receive(listener: int, call: str) -> HeldCall | None:
    """Call it when the listener is readable. None if a signal has ended the wait since."""
    try:
        number, thread, *values = _REQUEST.unpack(fcntl.ioctl(listener, _RECEIVE, bytes(_REQUEST.size)))
    except FileNotFoundError:
        return None
    if call != "msync":
        return HeldCall(number, thread, str(ctypes.c_int(values[0]).value))
    return HeldCall(
        number, thread, f"{values[0]:#x}, {values[1]}, {'MS_SYNC' if values[2] & _MS_SYNC else 0}"
    )


def answer(listener: int, held: HeldCall, error: str) -> bool:
    """With no `error`, the call runs. False if a signal has ended the wait since."""
    response = (0, -getattr(errno, error), 0) if error else (0, 0, _CONTINUE)
    try:
        fcntl.ioctl(listener, _SEND, _RESPONSE.pack(held.id, *response))
    except FileNotFoundError:
        return False
    return True


@functools.cache
def why_unavailable() -> str:
    """Why calls cannot be held, or "" if they can."""
    if platform.machine() not in _MACHINES:
        return f"it needs {' or '.join(_MACHINES)}"
    if tuple(map(int, re.findall(r"\d+", platform.release())[:2])) < _OLDEST_KERNEL:
        return "it needs Linux 5.5"
    try:
        subprocess.run(["true"], preexec_fn=lambda: hold("fsync"), check=True)
    except (OSError, subprocess.SubprocessError):
        return "this system allows no seccomp listener"
    return ""
