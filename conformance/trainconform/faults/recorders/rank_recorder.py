"""Records the ranks of a job into one history. Each has its own strace, so that one can be held back."""

import select
import signal
import tempfile
from pathlib import Path

import psutil

from trainconform.faults.rank_faults import RankFault
from trainconform.faults.recorders.history_writer import HistoryWriter
from trainconform.faults.recorders.strace_recorder import StraceRecorder
from trainconform.faults.recorders.system_calls import CallInterpreter
from trainconform.faults.strace import SystemCall
from trainconform.harness.idle import IdleClock
from trainconform.harness.waiting import TICK

# A rank that needs longer to reach its next operation only makes the order a less extreme one.
_IDLE_SECONDS = 0.2


class RankRecorder:
    def __init__(self, writer: HistoryWriter, scratch: Path) -> None:
        self.fault: RankFault | None = None
        self._writer, self._scratch = writer, scratch
        self._interpreter = CallInterpreter(writer, self._in_flight)
        self._recorders: list[StraceRecorder] = []
        self._pids: list[int] = []
        self._tracers: list[int] = []
        self._held: int | None = None
        self._others: list[IdleClock] = []

    def attach(self, pids: list[int]) -> None:
        """The ranks must be paused, in the order of `pids`."""
        self._pids = pids
        for pid in pids:
            scratch = Path(tempfile.mkdtemp(dir=self._scratch))
            self._recorders.append(recorder := StraceRecorder(self._writer, scratch, True, self._interpreter))
            children = [each.pid for each in psutil.Process(pid).children(recursive=True)]
            self._tracers.append(recorder.attach(pid, children))

    def _in_flight(self) -> list[SystemCall]:
        return [call for recorder in self._recorders for call in recorder.in_flight()]

    def record_until_readable(self, descriptors: list[int]) -> int:
        """Returns the one that is."""
        while True:
            ready = select.select(
                [*descriptors, *(each.fileno() for each in self._recorders)], [], [], TICK / 2
            )[0]
            for rank, recorder in enumerate(self._recorders):
                if recorder.fileno() in ready:
                    self._handle(rank)
            if self._held is not None and min(each.advance() for each in self._others) >= _IDLE_SECONDS:
                self._recorders[self._held].resume()
                self._held = None
            if readable := [each for each in descriptors if each in ready]:
                return readable[0]

    def _handle(self, rank: int) -> None:
        recorder, operations = self._recorders[rank], self._writer.history.operations
        self._writer.rank, count = rank, len(operations)
        recorder.read_events()
        for operation in operations[count:]:
            for clock in self._others:
                clock.seconds = 0.0
            if self.fault:
                self.fault.after(operation, self._pids)
        if (
            self.fault
            and (call := recorder.next_call)
            and (coming := self._interpreter.pending.preview(call))
        ):
            coming.rank = rank
            if self.fault.before(coming, self._pids, call.thread):
                ranks = enumerate(zip(self._pids, self._tracers, strict=True))
                self._held, self._others = rank, [IdleClock(*pids) for at, pids in ranks if at != rank]
                return
        recorder.resume()

    def finish(self, all_exited: bool) -> None:
        """If not `all_exited`, some ranks were killed or still run."""
        for rank, recorder in enumerate(self._recorders):
            self._writer.rank = rank
            recorder.stop()
        self._writer.rank = None
        self._interpreter.check_end(all_exited)

    def close(self) -> None:
        for recorder in self._recorders:
            # A rank may be exiting. strace's own detach then waits forever for its main thread.
            recorder.close(signal.SIGKILL)
