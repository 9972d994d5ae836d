"""Records a command, and fails one sync that strace could not single out."""

import os
import select
import signal
import socket
from pathlib import Path

from trainconform.faults import seccomp
from trainconform.faults.recorders.history_writer import HistoryWriter
from trainconform.faults.recorders.strace_recorder import StraceRecorder
from trainconform.faults.strace import SystemCall
from trainconform.faults.write_faults import InterceptedSync


class InterceptingRecorder(StraceRecorder):
    """A listener's filter hides its calls from strace, so this records them itself. Use it with `wrap`."""

    def __init__(
        self, writer: HistoryWriter, scratch: Path, watch_mmap: bool, fault: InterceptedSync
    ) -> None:
        super().__init__(writer, scratch, watch_mmap, untraced=fault.call)
        self._fault = fault
        self._ours, self._childs = socket.socketpair()
        self._listener: int | None = None
        self._sources = select.epoll()
        for descriptor in (self._pipe.descriptor, self._ours.fileno()):
            self._sources.register(descriptor, select.EPOLLIN)

    def prepare_child(self) -> None:
        super().prepare_child()
        socket.send_fds(self._childs, [b"listener"], [seccomp.hold(self._fault.call)])

    def fileno(self) -> int:
        return self._sources.fileno()

    def handle_events(self) -> None:
        for descriptor, events in self._sources.poll(0):
            if descriptor == self._pipe.descriptor:
                super().handle_events()
            elif descriptor == self._ours.fileno():
                [self._listener] = socket.recv_fds(self._ours, 16, 1, socket.MSG_CMSG_CLOEXEC)[1]
                self._sources.register(self._listener, select.EPOLLIN)
            elif events & select.EPOLLIN:
                self._answer(descriptor)
            else:
                self._sources.unregister(descriptor)  # the command's processes have all ended

    def close(self, signal_number: signal.Signals = signal.SIGTERM) -> None:
        super().close(signal_number)
        for each in (self._sources, self._ours, self._childs):
            each.close()
        if self._listener is not None:
            os.close(self._listener)

    def _answer(self, listener: int) -> None:
        fault = self._fault
        if not (held := seccomp.receive(listener, fault.call)):
            return
        coming = self._interpreter.preview_syncs(SystemCall(fault.call, held.thread, 0, held.text))
        error = fault.error if fault.hit is None and any(map(fault.target.matches, coming[:1])) else ""
        self._read(f"{held.thread} {fault.call}({held.text}) = {f'-1 {error} (INJECTED)' if error else 0}")
        # If a signal has ended the call, the history has a sync that never ran.
        if not seccomp.answer(listener, held, error) and (error or fault.hit is None):
            fault.missed = True
