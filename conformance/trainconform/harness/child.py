"""The life of one child: leave the server's group, run a job, reply, and exit."""

import atexit
import faulthandler
import os
import signal
import socket
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainconform.backend import Backend, Missing, NotRun, Unsupported
from trainconform.backend.part import AdapterError
from trainconform.harness import link, processes, verdict, waiting
from trainconform.harness.excuses import Excuses
from trainconform.harness.loading import Target
from trainconform.harness.verdict import Remarks, Violation

DUMP_STACKS = signal.SIGUSR2

log_path = Path(os.devnull)
"""Where this child's output goes."""


@dataclass(frozen=True)
class Start:
    """Call it for the backend, with its device started. Until then the child may fork."""

    unstarted: Callable[[], Backend]

    def __call__(self) -> Backend:
        backend = self.unstarted()
        backend.start()
        return backend


@dataclass(frozen=True)
class Job:
    """Call `function(start, *arguments)` with `folder` as the working directory. See `Start`."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    folder: Path
    hang_timeout: float
    excuses: Excuses = field(default_factory=Excuses)
    guest: Target | None = None
    """The backend, if it is not the server's own."""


@dataclass(frozen=True)
class Reply:
    value: Any = None
    failure: Exception | None = None
    remarks: Remarks = field(default_factory=Remarks)


def run_job(job: Job, backend: Callable[[], Backend], channel: socket.socket, log: Path) -> None:
    """Called in a fresh fork."""
    pid = os.getpid()
    _set_up(job, channel, log)
    with verdict.excusing(job.excuses):
        reply = answer(lambda: job.function(Start(backend), *job.arguments))
    processes.flush_output()
    # A fork made by the framework may come back through here too.
    if os.getpid() == pid:
        send_reply(reply)


def _set_up(job: Job, channel: socket.socket, log: Path) -> None:
    global log_path
    log_path = log
    os.setsid()
    processes.die_with_parent()
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    processes.print_stack_on_crash()
    faulthandler.register(DUMP_STACKS)
    # A suite started in the background inherits an ignored SIGINT; a user's job does not.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    # The import's exit handlers would clean up what later children still need.
    atexit._clear()
    os.chdir(job.folder)
    link.connect(channel)
    waiting.hang_timeout = job.hang_timeout


def answer(action: Callable[[], Any]) -> Reply:
    try:
        try:
            value = action()
        finally:
            verdict.raise_recorded_adapter_bug()
        return Reply(value, remarks=verdict.take_remarks())
    except Violation as violation:
        return Reply(failure=violation, remarks=verdict.take_remarks())
    except BaseException as error:
        return Reply(failure=as_plain_failure(error), remarks=verdict.take_remarks())


def as_plain_failure(error: BaseException) -> Exception:
    """One of our own classes, which the suite can unpickle without importing the adapter."""
    if isinstance(error, NotRun) and verdict.is_adapters(error):
        return Missing(str(error))
    if isinstance(error, Unsupported):
        return Unsupported(str(error), lacking_in=error.lacking_in, feature=error.feature)
    for kind in (Missing, NotRun, AdapterError, verdict.Timeout):
        if isinstance(error, kind):
            return kind(str(error))
    traceback.print_exception(error)
    return AdapterError(f"{verdict.describe(error)} (outside the operation under test)")


def send_reply(reply: Reply) -> None:
    try:
        link.send(link.MessageKind.REPLY, reply)
    except Exception as error:
        link.send(link.MessageKind.REPLY, Reply(failure=as_plain_failure(error)))
