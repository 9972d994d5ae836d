"""Finding and ending the processes that we started, and no others."""

import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Collection
from pathlib import Path

import psutil

from trainconform.harness.waiting import Countdown, wait_until

# Python's resource tracker frees its users' semaphores and shared memory once they are dead, and then exits.
_TRACKER_GRACE_SECONDS = 2
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_PTRACER = 0x59616D61


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def adopt_orphans() -> None:
    """Stay the ancestor of all that we start, even of a daemon that left our group (Linux)."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent(enable: bool = True) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL if enable else 0)


def allow_tracing() -> None:
    """Let our own descendants attach to us, which Yama forbids by default."""
    _prctl(_PR_SET_PTRACER, os.getpid())


def living_descendants() -> set[psutil.Process]:
    living = set()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                living.add(process)
    return living


def seconds_without_a_core(root: int) -> dict[int, float]:
    """How long a process and each of its descendants have been ready to run, and not run (Linux)."""
    waits = {}
    with contextlib.suppress(psutil.Error):
        for pid in [root, *(process.pid for process in psutil.Process(root).children(recursive=True))]:
            with contextlib.suppress(OSError):
                waits[pid] = int(Path(f"/proc/{pid}/schedstat").read_text().split()[1]) / 1e9
    return waits


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def end_child(pid: int) -> None:
    """On Linux its orphans become ours, for `end_descendants`. Elsewhere only its group can find them."""
    if sys.platform != "linux":
        kill_group(pid)
    with contextlib.suppress(ChildProcessError):
        if not os.waitpid(pid, os.WNOHANG)[0]:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def end_descendants(spared: Collection[psutil.Process] = ()) -> None:
    """Kill and reap every descendant but the spared."""

    grace = Countdown(_TRACKER_GRACE_SECONDS)

    def none_left() -> bool:
        if not _reap():
            return True
        doomed = living_descendants().difference(spared)
        in_grace = not grace.expired()
        for process in doomed:
            with contextlib.suppress(psutil.Error):
                if not (in_grace and "multiprocessing.resource_tracker" in " ".join(process.cmdline())):
                    process.kill()
        return not doomed

    wait_until(none_left)
    _reap()


def _reap() -> bool:
    """Collect the dead; say whether any child remains."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    names = {member.value: member.name for member in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"
