"""Records any command or process, with its threads and children, through strace."""

import os
import re
import signal
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from trainconform.backend import NotRun
from trainconform.faults import strace
from trainconform.faults.recorders.history_writer import HistoryWriter
from trainconform.faults.recorders.system_calls import CallInterpreter
from trainconform.faults.recorders.trace_pipe import TracePipe
from trainconform.faults.write_faults import FailedCall, FailedInEachThread

_EXIT = re.compile(r"(\d+)\s+\+\+\+ (?:exited with (\d+)|killed by (SIG\w+))")
# It waits while the pipe is claimed. A `preexec_fn` would fork this process, with its framework.
_AFTER_A_LINE = ("/bin/sh", "-c", 'read line && exec "$@"', "sh")


class StraceRecorder:
    def __init__(
        self,
        writer: HistoryWriter,
        scratch: Path,
        watch_mmap: bool,
        shared: CallInterpreter | None = None,
        untraced: str = "",
    ) -> None:
        """Recorders that write one history have a `shared` interpreter."""
        self.status: int | None = None
        """The command's exit status. strace itself runs until all the command's descendants have exited."""
        self.before_call: Callable[[strace.SystemCall], None] | None = None
        """Sees each call before the kernel does."""
        self.others: Sequence[int] = ()
        """Running processes that `wrap` and `adopt` are to trace along with the command."""
        self._writer = writer
        self._pipe = TracePipe(scratch / "trace")
        self._reader = strace.TraceReader()
        self._interpreter = shared or CallInterpreter(writer, self.in_flight)
        self._tracer: subprocess.Popen[bytes] | None = None
        self._messages: IO[bytes] | None = None
        calls = [*strace.TRACED, *(["mmap"] if watch_mmap else [])]
        traced = strace.call_set(each for each in calls if each != untraced)
        self._command = ["strace", *strace.FORMAT, "-o", str(self._pipe.path), "-e", f"trace={traced}"]
        if isinstance(fault := writer.fault, FailedCall):
            self._command += ["-e", f"inject={fault.call}:error={fault.error}:when={fault.ordinal}"]

    @property
    def pids(self) -> set[int]:
        """The processes and threads that were seen."""
        return {thread for thread, _ in self._reader.counts}

    @property
    def is_in_a_call(self) -> bool:
        return bool(self._pipe.partial_line)

    @property
    def next_call(self) -> strace.SystemCall | None:
        """While strace is stopped: the call that it is about to let the kernel see."""
        return self.in_flight()[-1] if self.is_in_a_call else None

    def in_flight(self) -> list[strace.SystemCall]:
        return self._reader.in_flight(self._pipe.partial_line)

    def wrap(self, arguments: list[str], environment: dict[str, str]) -> list[str]:
        """The command that runs those arguments, recorded. Its process must call `prepare_child` first."""
        others = [f"-p{pid}" for pid in self.others]
        return [*self._command, "-f", "-q", *strace.filter_options(), *others, "--", *arguments]

    def prepare_child(self) -> None:
        self._pipe.claim(os.getpid())

    def attach(self, pid: int, children: Sequence[int] = ()) -> int:
        """Trace a running process, and return strace's id.

        With a `FailedCall`, trace only its thread or its path.
        """
        fault, options = self._writer.fault, ["-f"]
        if isinstance(fault, FailedCall) and not isinstance(fault, FailedInEachThread):
            options = ["-f", "-P", str(self._writer.root / fault.path)] if fault.path else []
        self._tracer = self._attach(pid, options, children)
        self._interpreter.watch_maps_of(pid)
        return self._tracer.pid

    def adopt(self, pid: int) -> subprocess.Popen[bytes]:
        """Trace a process that has yet to begin its work, as `wrap` would. The caller ends the tracer."""
        return self._attach(pid, ["-f"], self.others)

    def _attach(self, pid: int, options: list[str], children: Sequence[int] = ()) -> subprocess.Popen[bytes]:
        self._reader.main_thread = pid
        pids = ",".join(map(str, [pid, *children]))
        command = [*_AFTER_A_LINE, *self._command, *options, "-p", pids]
        tracer = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE)
        assert tracer.stdin is not None and tracer.stderr is not None
        self._pipe.claim(tracer.pid)
        tracer.stdin.write(b"\n")
        tracer.stdin.close()
        self._messages = tracer.stderr
        greeting = self._messages.readline().decode(errors="replace").strip()
        if "attached" not in greeting:
            raise NotRun(f"strace could not attach: {greeting}")
        os.set_blocking(self._messages.fileno(), False)
        return tracer

    def fileno(self) -> int:
        return self._pipe.descriptor

    def handle_events(self) -> None:
        self.read_events()
        if self.before_call and (call := self.next_call):
            self.before_call(call)
        self.resume()

    def read_events(self) -> None:
        """strace, and with it all that it traces, stays stopped until `resume`."""
        self._pipe.pass_lines(self._read)
        if self._messages:
            # It announces each new thread there, and would block on a full pipe.
            self._messages.read()

    def resume(self) -> None:
        self._pipe.resume()

    def stop(self) -> None:
        """Read the last calls of an attached process, and keep it paused."""
        if self._tracer:
            self._pipe.hold(self._read)

    def finish(self, all_exited: bool = True) -> None:
        """If not `all_exited`, the run was killed, and strace may not have printed its last calls."""
        self.stop()
        self._interpreter.check_end(all_exited)
        history = self._writer.history
        history.main_thread, history.calls = self._reader.main_thread, self._reader.counts

    def close(self, signal_number: signal.Signals = signal.SIGTERM) -> None:
        if self._tracer:
            self._pipe.release()
            self._tracer.send_signal(signal_number)
            self._tracer.send_signal(signal.SIGCONT)
            while self._tracer.poll() is None:
                with suppress(subprocess.TimeoutExpired):
                    self._tracer.wait(0.002)
                self._pipe.pass_lines(lambda line: None)
        if self._messages:
            self._messages.close()
        self._pipe.close()
        self._interpreter.close()

    def _read(self, line: str) -> None:
        if call := self._reader.read(line):
            self._interpreter.see(call)
        elif (ended := _EXIT.match(line)) and int(ended[1]) == self._reader.main_thread:
            self.status = int(ended[2]) if ended[2] else -getattr(signal, ended[3], signal.SIGKILL)
        if self._reader.main_thread in self.others:
            self._reader.main_thread = 0  # the command has yet to make a call
