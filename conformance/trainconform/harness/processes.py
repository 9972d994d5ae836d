"""Forking, finding and ending the processes that we started, and no others."""

import contextlib
import ctypes
import faulthandler
import gc
import os
import signal
import sys
import warnings
from collections.abc import Callable, Collection, Iterator

import psutil

from trainconform.harness.waiting import Deadline, wait_until

# Python's resource tracker frees its users' semaphores and shared memory once they are dead, and then exits.
_TRACKER_GRACE_SECONDS = 2
_SELDOM_THRESHOLD = 250_000
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_PTRACER = 0x59616D61
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None


class Fork:
    """Calls a function in a forked process, with `poll` and `wait` as in `subprocess.Popen`.

    The exit status is what the function returns, or 1 if it raises. No exit handler runs.
    """

    def __init__(self, function: Callable[[], int | None]) -> None:
        self.returncode: int | None = None
        flush_output()
        with warnings.catch_warnings():
            # Threads that a framework's import started are its adapter's concern: see Backend.fork_safe.
            warnings.simplefilter("ignore", DeprecationWarning)
            self.pid = os.fork()
        if self.pid == 0:
            status = 1
            try:
                status = function() or 0
            finally:
                os._exit(status)

    def poll(self) -> int | None:
        return self._reap(os.WNOHANG)

    def wait(self) -> int:
        """Its exit status, or minus the signal that ended it."""
        status = self._reap(0)
        assert status is not None
        return status

    def kill(self) -> None:
        """End it, and wait for that. What it started is left to `end_descendants`."""
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)
            self.wait()

    def _reap(self, options: int) -> int | None:
        if self.returncode is None:
            pid, status = os.waitpid(self.pid, options)
            self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode


@contextlib.contextmanager
def readable_at_exit(pid: int) -> Iterator[list[int]]:
    """A descriptor to select on. There is none before Linux 5.3, so the caller must also poll."""
    descriptors = []
    with contextlib.suppress(AttributeError, OSError):
        descriptors.append(os.pidfd_open(pid))
    try:
        yield descriptors
    finally:
        for each in descriptors:
            os.close(each)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


@contextlib.contextmanager
def collecting_seldom() -> Iterator[None]:
    """For imports. They leave little garbage, and the search for it takes a tenth of their time."""
    usual = gc.get_threshold()
    gc.set_threshold(_SELDOM_THRESHOLD)
    try:
        yield
    finally:
        # Unless the framework has chosen its own.
        if gc.get_threshold()[0] == _SELDOM_THRESHOLD:
            gc.set_threshold(usual[0])


def print_stack_on_crash() -> None:
    if sys.version_info >= (3, 14):
        # The C stack would push the Python one out of the output's tail, which is all that a report keeps.
        faulthandler.enable(c_stack=False)
    else:
        faulthandler.enable()


def _prctl(option: int, value: int) -> None:
    if _LIBC:
        _LIBC.prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def adopt_orphans() -> None:
    """Stay the ancestor of all that we start, even of a daemon that left our group (Linux)."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent(enable: bool = True) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL if enable else 0)


def allow_tracing(tracer: int) -> None:
    """Let that process and its descendants attach to us, which Yama forbids by default."""
    _prctl(_PR_SET_PTRACER, tracer)


def living_descendants() -> set[psutil.Process]:
    return _descendants(lambda process: process.status() != psutil.STATUS_ZOMBIE)


def _has_threads(process: psutil.Process) -> bool:
    """A process looks like a zombie once its main thread has ended, though others may still run."""
    return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1


def _descendants(condition: Callable[[psutil.Process], bool]) -> set[psutil.Process]:
    found = set()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if condition(process):
                found.add(process)
    return found


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def is_resource_tracker(process: psutil.Process) -> bool:
    return "multiprocessing.resource_tracker" in " ".join(process.cmdline())


def end_descendants(spared: Collection[psutil.Process] = ()) -> None:
    """Kill and reap every descendant but the spared."""
    grace = Deadline(_TRACKER_GRACE_SECONDS)

    def none_left() -> bool:
        if not reap_children():
            return True
        doomed = _descendants(_has_threads).difference(spared)
        in_grace = not grace.expired()
        for process in doomed:
            with contextlib.suppress(psutil.Error):
                if not (in_grace and is_resource_tracker(process)):
                    process.kill()
        return not doomed

    wait_until(none_left)
    reap_children()


def reap_children() -> bool:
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
