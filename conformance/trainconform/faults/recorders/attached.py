"""Records the current process, from a forked child that watches it."""

import os
import pickle
import select
import socket
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from trainconform.faults import state
from trainconform.faults.content import ContentStore
from trainconform.faults.history import History
from trainconform.faults.recorders import Recorder, new_recorder
from trainconform.faults.recorders.history_writer import HistoryWriter
from trainconform.faults.recorders.hook import sitecustomize
from trainconform.faults.recorders.hook_recorder import HookRecorder
from trainconform.faults.write_faults import WriteFault
from trainconform.harness import processes


class Recording:
    """Creating one forks, so do that before any thread or device starts.

    If the fault hits the wrong call, the file `missed` is created at once, since this process may then die.
    """

    def __init__(self, root: Path, fault: WriteFault | None, missed: Path) -> None:
        self._root = Path(os.path.realpath(root))
        # strace does not trace send and recv, so these messages stay out of the history.
        self._socket, theirs = socket.socketpair()
        pid = os.getpid()

        def watch() -> None:
            self._socket.close()
            _watch(pid, self._root, fault, missed, theirs)

        with theirs:
            self._watcher = processes.Fork(watch)
        self._answers = self._socket.makefile("rb")

    def begin(self) -> None:
        processes.allow_tracing(os.getpid())
        if hook_address := self._ask(b"b"):
            sitecustomize.install(hook_address, str(self._root))

    def mark(self) -> int:
        """The index of the latest operation."""
        index: int = self._ask(b"m")
        return index

    def end(self) -> tuple[History, WriteFault | None]:
        recorded: tuple[History, WriteFault | None] = self._ask(b"e")
        # It has nothing left to do, and a server that finds an orphan has to search all processes for more.
        with suppress(ChildProcessError):
            self._watcher.wait()
        return recorded

    def _ask(self, question: bytes) -> Any:
        self._socket.send(question)
        answer = pickle.load(self._answers)
        if isinstance(answer, Exception):
            raise answer
        return answer


def _watch(pid: int, root: Path, fault: WriteFault | None, missed: Path, control: socket.socket) -> None:
    if control.recv(1):
        try:
            with tempfile.TemporaryDirectory(dir=missed.parent) as scratch:
                answer: object = _record(pid, root, fault, missed, control, Path(scratch))
        except Exception as error:
            answer = error
        control.sendall(pickle.dumps(answer))


def _record(
    pid: int, root: Path, fault: WriteFault | None, missed: Path, control: socket.socket, scratch: Path
) -> tuple[History, WriteFault | None]:
    writer = HistoryWriter(root, state.take(root), ContentStore(), fault)
    with closing(new_recorder(writer, scratch)) as recorder:
        recorder.attach(pid)
        if fault:
            fault.start(pid, root, writer.state)
        control.sendall(pickle.dumps(recorder.address if isinstance(recorder, HookRecorder) else ""))
        while True:
            if recorder.fileno() in select.select([recorder.fileno(), control.fileno()], [], [])[0]:
                _handle_events(recorder, fault, missed)
            elif control.recv(1) == b"m":
                control.sendall(pickle.dumps(len(writer.history.operations) - 1))
            else:
                recorder.finish()
                break
    if fault and fault.active:
        fault.end()
    return writer.history, fault


def _handle_events(recorder: Recorder, fault: WriteFault | None, missed: Path) -> None:
    if isinstance(recorder, HookRecorder):
        recorder.handle_events()
        return
    recorder.read_events()
    # While the caller is still paused, since this process ends with it.
    if fault and fault.missed:
        missed.touch()
    recorder.resume()
