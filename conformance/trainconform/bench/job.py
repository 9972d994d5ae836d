"""Drives a function of `timed` in a child of the harness, which sees to hangs, crashes and clean-up."""

import contextlib
import os
import select
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import psutil

from trainconform.backend import NotRun, Unsupported
from trainconform.backend.part import NoVerdict
from trainconform.bench.timed import SOCKET, Halt
from trainconform.harness.remote import Remote, value_of
from trainconform.harness.supervisor import Ending
from trainconform.harness.verdict import Violation
from trainconform.harness.waiting import TICK

POLL = 0.005


class Failed(Exception):
    """The backend raised, crashed, hung, or did not do what its plan asks."""

    def __init__(self, reason: str, output: str = "") -> None:
        super().__init__(reason)
        self.output = output


def result_of(ending: Ending) -> Any:
    """What the child returned. Raises `Failed`, unless the backend or the machine only lacks something."""
    try:
        return value_of(ending)
    except (Unsupported, NotRun):
        raise
    except Violation as violation:
        raise Failed(f"in {violation.subject}, {violation.actual}", ending.output) from None
    except NoVerdict as error:
        raise Failed(str(error), ending.output) from None


class Job:
    """It is halted, except in `advance`."""

    def __init__(self, connection: Connection, ending: Future[Ending]) -> None:
        self._connection, self._ending = connection, ending
        self.pid: int = self._receive()

    def advance(self, meanwhile: Callable[[], object] | None = None) -> Halt:
        """Let it run to its next halt."""
        halt: Halt = self._exchange(None, meanwhile)
        return halt

    def ask(self, question: Callable[[Any], Any]) -> Any:
        """The function's value for the adapter's part."""
        return self._exchange(question)

    def check(self) -> None:
        if self._ending.done():
            _raise_end(self._ending)

    def _exchange(self, message: object, meanwhile: Callable[[], object] | None = None) -> Any:
        with contextlib.suppress(ConnectionError):
            self._connection.send(message)
        return self._receive(meanwhile)

    def _receive(self, meanwhile: Callable[[], object] | None = None) -> Any:
        while not self._connection.poll(POLL if meanwhile else TICK):
            self.check()
            if meanwhile:
                meanwhile()
        try:
            return self._connection.recv()
        except (EOFError, ConnectionError):
            _raise_end(self._ending)


def _raise_end(ending: Future[Ending]) -> NoReturn:
    result_of(ending.result())
    raise Failed("the job ended early")


@contextlib.contextmanager
def started(remote: Remote[Any], function: Callable[..., None], *arguments: Any) -> Iterator[Job]:
    """Afterwards the job is killed, as by a failure, and so never makes a last save."""
    with ThreadPoolExecutor(1) as pool, socket.socket(socket.AF_UNIX) as listener:
        # A socket's path has room for about 100 bytes.
        folder = os.open(remote.folder, os.O_PATH)
        try:
            listener.bind(f"/proc/self/fd/{folder}/{SOCKET}")
        finally:
            os.close(folder)
        listener.listen()
        ending = pool.submit(remote.watch, function, *arguments)
        while not select.select([listener], [], [], TICK)[0]:
            if ending.done():
                _raise_end(ending)
        with Connection(listener.accept()[0].detach()) as connection:
            job = Job(connection, ending)
            process = psutil.Process(job.pid)
            try:
                yield job
            finally:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
                wait([ending])
