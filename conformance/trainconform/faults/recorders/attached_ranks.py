"""Records the ranks of a launch, from a fork of the process that launches them."""

import os
import tempfile
from contextlib import closing, suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path
from socket import AF_UNIX, socket

from trainconform.faults import state
from trainconform.faults.content import ContentStore
from trainconform.faults.history import History
from trainconform.faults.rank_faults import RankFault
from trainconform.faults.recorders.history_writer import HistoryWriter
from trainconform.faults.recorders.rank_recorder import RankRecorder
from trainconform.harness import processes

# Relative to the launch's folder, since an absolute path may be too long for a socket.
_SOCKET = "recorder"
_PID_FILE = Path("recorder-pid")


@dataclass(frozen=True)
class RankHistory:
    history: History
    mark: int
    """The last operation before the fault was armed."""
    struck: str
    """Where the fault hit, or "" if it did not."""


class RankRecording:
    """The launching process's side. Make it in the launch's folder, before the ranks start."""

    def __init__(self, root: Path, fault: RankFault | None) -> None:
        self._control, theirs = Pipe()
        with theirs, socket(AF_UNIX) as listener:
            listener.bind(_SOCKET)
            listener.listen()
            watcher = processes.Fork(lambda: _watch(Path(os.path.realpath(root)), fault, listener, theirs))
        _PID_FILE.write_text(str(watcher.pid))

    def end(self, all_exited: bool) -> RankHistory | None:
        """None if the ranks never got as far as `arm`."""
        # A watcher that failed has answered and gone.
        with suppress(ConnectionError):
            self._control.send(all_exited)
        answer: RankHistory | Exception | None = self._control.recv()
        if isinstance(answer, Exception):
            raise answer
        return answer


class RecorderLink:
    """A rank's side. Each rank makes one, and one of them makes the calls, while the others wait."""

    def __init__(self) -> None:
        processes.allow_tracing(int(_PID_FILE.read_text()))

    def begin(self, pids: list[int]) -> None:
        with socket(AF_UNIX) as connection:
            connection.connect(_SOCKET)
            self._connection = Connection(connection.detach())
        self._ask(pids)

    def arm(self) -> None:
        self._ask(None)

    def _ask(self, question: object) -> None:
        self._connection.send(question)
        self._connection.recv()


def _watch(root: Path, fault: RankFault | None, listener: socket, control: Connection) -> None:
    try:
        answer: object = _record(root, fault, listener, control)
    except Exception as error:
        answer = error
    control.send(answer)


def _temporary_folder(root: Path) -> Path | None:
    """A save may be written there first. None if the suite's own files are in it too."""
    folder = Path(tempfile.gettempdir()).resolve()
    return None if root.is_relative_to(folder) else folder


def _record(root: Path, fault: RankFault | None, listener: socket, control: Connection) -> RankHistory | None:
    if control in wait([control, listener]):
        return None
    with Connection(listener.accept()[0].detach()) as rank, tempfile.TemporaryDirectory(dir=".") as scratch:
        pids = rank.recv()
        writer = HistoryWriter(root, state.take(root), ContentStore(), temporary=_temporary_folder(root))
        with closing(recorder := RankRecorder(writer, Path(scratch).absolute())):
            recorder.attach(pids)
            rank.send(None)
            if recorder.record_until_readable([rank.fileno(), control.fileno()]) == control.fileno():
                return None
            recorder.fault, mark = fault, len(writer.history.operations) - 1
            # A rank's death makes its connection readable too.
            with suppress(ConnectionError):
                rank.send(None)
            recorder.record_until_readable([control.fileno()])
            recorder.finish(all_exited=control.recv())
    return RankHistory(writer.history, mark, fault.struck if fault else "")
