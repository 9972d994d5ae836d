"""One forked worker process, which answers tasks in order and cannot outlive its parent.

It handles these failures:
- The worker is stuck in the dataset: it is always ended by SIGKILL, and holds nothing that needs care.
- The parent is killed: its end of a lifeline pipe closes, and the kernel then kills the worker.
- A signal goes to the whole process group: the worker ignores it, and the parent decides.
- The worker dies: the parent's wait ends with an error that names the signal.

multiprocessing is not used: its resource tracker and fork server are processes that stay behind.
"""

import contextlib
import os
import select
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from io import FileIO
from typing import Any

from trainref.io.channel import Channel
from trainref.io.exception_wrapper import ExceptionWrapper
from trainref.io.loans import Lender
from trainref.io.memory_files import anonymous_memory
from trainref.io.open_files import read_positions
from trainref.io.packing import pack
from trainref.io.worker_loop import run_child
from trainref.ipc import flush_output

Handle = FileIO | socket.socket

# The handles that this process holds for its workers. A forked child closes all but its own.
_handles: set[Handle] = set()
_starting = threading.RLock()
_this_thread = threading.local()


def _close_inherited_handles() -> None:
    global _starting
    _starting = threading.RLock()
    _close(_handles.difference(vars(_this_thread).pop("for_child", ())))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_handles)


class Worker:
    """The parent's side of a worker. `unanswered` counts the tasks whose replies are still to be read."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.unanswered = 0
        self.pid = 0
        self._parent_pid = os.getpid()
        self._ending: str | None = "was never started"
        self._handles: list[Handle] = []

    def start(self, serve: Callable[[Any], Any], depth: int, use_shared_memory: bool) -> None:
        """Fork. Whether or not this succeeds, `stop` releases what it took."""
        flush_output()
        # Block signals until every handle is recorded and the child has its own handlers.
        with _starting, _signals_blocked() as mask:
            link, child_link = map(self._hold, socket.socketpair())
            read_end, write_end = os.pipe()
            child_lifeline = self._hold(FileIO(read_end, "r"))
            self._hold(FileIO(write_end, "w"))
            tasks = self._hold(anonymous_memory())
            replies = self._hold(anonymous_memory()) if use_shared_memory else None
            for end in (link, child_link):
                end.setblocking(True)  # whatever socket.setdefaulttimeout says
            self._channel = Channel(link, tasks, replies, depth)
            self._replies = select.poll()
            self._replies.register(link, select.POLLIN)

            positions = read_positions()
            self.pid = _fork(for_child=(child_link, child_lifeline, tasks, replies))
            if self.pid == 0:
                channel = Channel(child_link, replies, tasks, depth, Lender(depth))
                run_child(serve, channel, child_lifeline, mask, positions)
            self._ending = None
            _close({child_link, child_lifeline})

    def send(self, task: object) -> None:
        self.unanswered += 1
        channel = self._channel
        try:  # noqa: SIM105, since contextlib.suppress takes as long as the sending
            channel.send(pack((task, channel.borrower.give_back())))
        except ConnectionError:
            pass  # a dead worker is reported when its reply is due, after the batches that come before

    def has_reply(self, within_seconds: float) -> bool:
        return bool(self._replies.poll(within_seconds * 1000))

    def receive(self) -> Any:
        try:
            reply = self._channel.receive()
        except (EOFError, ConnectionError):
            self.stop()
            raise self._death() from None
        self.unanswered -= 1
        if isinstance(reply, ExceptionWrapper):
            raise reply.rebuild()
        return reply

    def check_alive(self) -> None:
        self._reap(os.WNOHANG)
        if self._ending is not None:
            raise self._death()

    def kill(self) -> None:
        # Once reaped, a pid may be someone else's.
        self._reap(os.WNOHANG)
        if self._ending is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def stop(self) -> None:
        self.kill()
        _close(set(self._handles))
        self._reap(0)

    def _hold(self, handle: Any) -> Any:
        self._handles.append(handle)
        _handles.add(handle)
        return handle

    def _reap(self, options: int) -> None:
        if os.getpid() != self._parent_pid:
            self._ending = "belongs to another process"
        if self._ending is not None:
            return
        try:
            pid, status = os.waitpid(self.pid, options)
        except ChildProcessError:  # SIGCHLD is ignored, or other code waited for it
            self._ending = "has ended"
            return
        if pid:
            self._ending = _describe(os.waitstatus_to_exitcode(status))

    def _death(self) -> RuntimeError:
        return RuntimeError(f"DataLoader worker {self.number} (pid {self.pid}) {self._ending}")


def _describe(exit_code: int) -> str:
    if exit_code >= 0:
        return f"exited with status {exit_code}"
    names = {member.value: member.name for member in signal.Signals}
    hint = "; the machine may have run out of memory" if -exit_code == signal.SIGKILL else ""
    return f"was killed by signal {-exit_code} ({names.get(-exit_code, 'unnamed')}){hint}"


def _close(handles: set[Handle]) -> None:
    for handle in handles:
        handle.close()
        _handles.discard(handle)


@contextlib.contextmanager
def _signals_blocked() -> Iterator[set[Any]]:
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        yield mask
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _fork(for_child: tuple[Handle | None, ...]) -> int:
    _this_thread.for_child = for_child
    try:
        if sys.version_info < (3, 12):
            return os.fork()
        # Python warns that a child may inherit a lock held by another thread. A worker needs none of the
        # monitor's or the background saver's, and replaces those of NumPy, stdout and stderr.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".*use of fork\(\) may lead to deadlocks", DeprecationWarning)
            return os.fork()
    finally:
        _this_thread.for_child = ()
