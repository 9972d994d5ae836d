"""Records this very process for a while, from a fork that watches it."""

import os
import pickle
import select
import socket
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any, NoReturn

from trainconform.faults import state
from trainconform.faults.content import Store
from trainconform.faults.history import History
from trainconform.faults.recorders import new_recorder
from trainconform.faults.recorders.hook import sitecustomize
from trainconform.faults.recorders.journal import Journal
from trainconform.faults.recorders.python_hook import HookRecorder
from trainconform.faults.write_faults import WriteFault
from trainconform.harness import processes


class Recording:
    """Making one forks, so do that before any thread or device starts.

    If the fault misses its aim, the file `missed` is made at once, since we may not live to be told.
    """

    def __init__(self, root: Path, fault: WriteFault | None, missed: Path) -> None:
        self._root = Path(os.path.realpath(root))
        # What goes through a socket's own calls is not traced.
        self._socket, theirs = socket.socketpair()
        pid = os.getpid()
        if os.fork() == 0:
            self._socket.close()
            _watch(pid, self._root, fault, missed, theirs)
        theirs.close()
        self._answers = self._socket.makefile("rb")

    def begin(self) -> None:
        processes.allow_tracing()
        if hook_address := self._ask(b"b"):
            sitecustomize.install(hook_address, str(self._root))

    def mark(self) -> int:
        """The index of the latest operation."""
        index: int = self._ask(b"m")
        return index

    def end(self) -> tuple[History, WriteFault | None]:
        recorded: tuple[History, WriteFault | None] = self._ask(b"e")
        return recorded

    def _ask(self, question: bytes) -> Any:
        self._socket.send(question)
        answer = pickle.load(self._answers)
        if isinstance(answer, Exception):
            raise answer
        return answer


def _watch(pid: int, root: Path, fault: WriteFault | None, missed: Path, control: socket.socket) -> NoReturn:
    try:
        if control.recv(1):
            try:
                with tempfile.TemporaryDirectory(dir=missed.parent) as scratch:
                    answer: object = _record(pid, root, fault, missed, control, Path(scratch))
            except Exception as error:
                answer = error
            control.sendall(pickle.dumps(answer))
    finally:
        os._exit(0)


def _record(
    pid: int, root: Path, fault: WriteFault | None, missed: Path, control: socket.socket, scratch: Path
) -> tuple[History, WriteFault | None]:
    journal = Journal(root, state.take(root), Store(), fault)
    with closing(new_recorder(journal, scratch)) as recorder:
        recorder.attach(pid)
        if fault:
            fault.start(pid, root, journal.state)
        control.sendall(pickle.dumps(recorder.address if isinstance(recorder, HookRecorder) else ""))
        while True:
            if recorder.fileno() in select.select([recorder.fileno(), control.fileno()], [], [])[0]:
                recorder.attend()
                if fault and fault.missed:
                    missed.touch()
            elif control.recv(1) == b"m":
                control.sendall(pickle.dumps(len(journal.history.operations) - 1))
            else:
                recorder.finish()
                break
    if fault and fault.active:
        fault.end()
    return journal.history, fault
