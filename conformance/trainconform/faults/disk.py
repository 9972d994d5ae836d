"""Prepares a process for a full or read-only disk. It works for native code, and for root."""

import ctypes
import os
import resource
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from trainconform.harness import processes, shared_memory

_CAPABILITY_VERSION_3 = 0x20080522
_CAP_DAC_OVERRIDE = 1
_PR_CAPBSET_DROP = 24


def prepare_size_limit(on_hit: Callable[[], None] | None) -> None:
    """A write past the limit will fail and call `on_hit`; with None, it will kill us. Main thread only."""
    # Python would store a truncated .pyc file, which would break every later run.
    sys.dont_write_bytecode = True
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if on_hit is None else lambda *_: on_hit())


def drop_output() -> None:
    """Our log is a file too, which a limit on size would hit first."""
    processes.flush_output()
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)


def obey_permissions() -> None:
    """Give up root's right to write anywhere. Threads that start later inherit that."""
    libc = ctypes.CDLL(None)
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
    effective_first = (ctypes.c_uint32 * 6)()
    if libc.capget(header, effective_first) == 0:
        effective_first[0] &= ~(1 << _CAP_DAC_OVERRIDE)
        libc.capset(header, effective_first)


def deny_overriding_permissions() -> None:
    """The programs that this process executes obey permissions, even as root."""
    ctypes.CDLL(None).prctl(_PR_CAPBSET_DROP, ctypes.c_ulong(_CAP_DAC_OVERRIDE), 0, 0, 0)


def another_filesystem(folder: Path, *candidates: Path) -> Path | None:
    """A writable folder on a different filesystem from `folder`, like a cluster node's /tmp."""
    others = (each for each in (shared_memory.FOLDER, *candidates) if os.access(each, os.W_OK))
    return next((each for each in others if each.stat().st_dev != folder.stat().st_dev), None)


NO_OTHER_FILESYSTEM = "there is no other filesystem for the temporary folder (mount a tmpfs at /dev/shm)"
