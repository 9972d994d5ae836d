"""Makes this process's writes fail as on a full or read-only disk, native code's too, and for root too."""

import ctypes
import os
import resource
import signal
import stat
import sys
from collections.abc import Callable
from pathlib import Path

from trainconform.harness import child

_CAPABILITY_VERSION_3 = 0x20080522
_CAP_DAC_OVERRIDE = 1
_PR_CAPBSET_DROP = 24


def prepare_size_limit(on_hit: Callable[[], None] | None) -> None:
    """A write past the limit will fail and call `on_hit`; with None, it will kill us. Main thread only."""
    # Python would store a cut bytecode file, and trip over it in every later run.
    sys.dont_write_bytecode = True
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if on_hit is None else lambda *_: on_hit())


def limit_file_size(size: int) -> None:
    """No file can grow past `size` bytes from now on. Our output is dropped, since its log is a file too."""
    child.flush_output()
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def obey_permissions() -> None:
    """Give up root's right to write anywhere. Threads that start later inherit that."""
    libc = ctypes.CDLL(None)
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
    effective_first = (ctypes.c_uint32 * 6)()
    if libc.capget(header, effective_first) == 0:
        effective_first[0] &= ~(1 << _CAP_DAC_OVERRIDE)
        libc.capset(header, effective_first)


def deny_overriding_permissions() -> None:
    """The programs that this process goes on to execute obey permissions, even as root."""
    ctypes.CDLL(None).prctl(_PR_CAPBSET_DROP, ctypes.c_ulong(_CAP_DAC_OVERRIDE), 0, 0, 0)


def set_writable(root: Path, writable: bool) -> None:
    for folder, _, files in os.walk(root):
        for path in (Path(folder), *(Path(folder, name) for name in files)):
            if not path.is_symlink():
                mode = stat.S_IMODE(path.stat().st_mode)
                path.chmod(mode | stat.S_IWUSR if writable else mode & ~0o222)
