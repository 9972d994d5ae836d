"""Watches any command, its threads and its children through strace."""

import os
import re
import signal
from pathlib import Path

from trainconform.audit.runs import MEMORY_MAP, Kind, Operation
from trainconform.audit.watching.journal import Journal
from trainconform.audit.watching.trace_pipe import TracePipe
from trainconform.faults import strace
from trainconform.faults.strace import Call

_KINDS = {
    **dict.fromkeys(strace.WRITES + strace.COPIES, Kind.WRITE),
    **dict.fromkeys(strace.RENAMES, Kind.RENAME),
    **dict.fromkeys(strace.LINKS, Kind.LINK),
    **dict.fromkeys(strace.MKDIRS, Kind.MKDIR),
    **dict.fromkeys(strace.REMOVALS, Kind.REMOVE),
    **dict.fromkeys(strace.SYNCS, Kind.SYNC),
}
_EXIT = re.compile(r"(\d+)\s+\+\+\+ (?:exited with (\d+)|killed by (SIG\w+))")
_FAILURES_OF_NOTE = ("EFBIG", "EACCES")
# Past this size, a file that is being written is looked at only when it has doubled.
_LARGE_BYTES = 4 << 20
_MOST_ELSEWHERE = 1000


class SystemCallWatcher:
    def __init__(self, journal: Journal, folder: Path, record: bool) -> None:
        self.status: int | None = None
        """The command's. strace itself goes on for as long as anything that the command started."""
        self._journal = journal
        self._record = record
        self._pipe = TracePipe(folder / "trace", hold=record)
        self._reader = strace.Reader(Path.cwd())
        self._command_pid = ""

    def fileno(self) -> int:
        return self._pipe.descriptor

    def close(self) -> None:
        os.close(self._pipe.descriptor)

    def wrap(self, arguments: list[str], environment: dict[str, str]) -> list[str]:
        traced = [each for each in strace.TRACED if self._record or each != "close"]
        command = ["strace", "-f", "--seccomp-bpf", "-q", "-y", "-xx", "-s0", "-o", str(self._pipe.path)]
        command += ["-e", f"trace={strace.call_set([*traced, 'msync', 'execve', 'chdir', 'fchdir'])}"]
        return [*command, "--", *arguments]

    def prepare_child(self) -> None:
        self._pipe.claim()

    def attend(self) -> None:
        self._pipe.pass_lines(self._read)

    def finish(self) -> None:
        self._journal.run.watched = True

    def _read(self, line: str) -> None:
        self._command_pid = self._command_pid or line.partition(" ")[0]
        if call := self._reader.read(line):
            self._see(call)
        elif (ended := _EXIT.match(line)) and ended[1] == self._command_pid:
            self.status = int(ended[2]) if ended[2] else -getattr(signal, ended[3], signal.SIGKILL)

    def _see(self, call: Call) -> None:
        journal = self._journal
        if call.name in ("sync", "syncfs") and not call.failed:
            journal.add(Operation(Kind.SYNC, "everything", call=call), call.thread)
        elif call.name == "msync" and "MS_SYNC" in call.arguments:
            journal.add(Operation(Kind.SYNC, MEMORY_MAP, call=call), call.thread)
        elif call.paths and (not call.failed or call.error in _FAILURES_OF_NOTE):
            path = call.opened or call.paths[-1]
            name = journal.name_of(path)
            if call.name in strace.RENAMES and name is None and (gone := journal.name_of(call.paths[0])):
                self._add(Operation(Kind.REMOVE, gone, error=call.error, call=call), call)
            elif name is None:
                self._see_elsewhere(call, path)
            elif call.name == "close":
                self._see_close(name, call)
            elif kind := self._kind_of(call, name):
                is_move = kind in (Kind.RENAME, Kind.LINK)
                source = (journal.name_of(call.paths[0]) or str(call.paths[0])) if is_move else ""
                self._add(Operation(kind, name, source, call.error, call), call)

    def _kind_of(self, call: Call, name: str) -> Kind | None:
        if call.name not in strace.OPENS:
            return _KINDS.get(call.name)
        if call.opens_to_write and (call.name == "creat" or re.search("O_TRUNC|O_EXCL", call.arguments)):
            return Kind.CREATE
        if "O_WRONLY" not in call.arguments and not call.failed:
            self._journal.add_read(name)
        if not call.opens_to_write or "O_TMPFILE" in call.arguments:
            return None
        return Kind.APPEND if "O_APPEND" in call.arguments else Kind.UPDATE

    def _add(self, operation: Operation, call: Call) -> None:
        if self._record and not self._is_large_write(operation):
            operation.state = self._journal.look()
        self._journal.add(operation, call.thread)

    def _is_large_write(self, operation: Operation) -> bool:
        seen = self._journal.state.get(operation.name)
        if operation.kind != Kind.WRITE or seen is None or seen.size < _LARGE_BYTES:
            return False
        try:
            return (self._journal.root / operation.name).stat().st_size < 2 * seen.size
        except OSError:
            return False

    def _see_close(self, name: str, call: Call) -> None:
        """Stores through mmap and the rest of a large file show here."""
        journal = self._journal
        before = journal.state.get(name)
        if before and before.kind == "file" and journal.look().get(name, before) != before:
            journal.add(Operation(Kind.WRITE, name, call=call, state=journal.state), call.thread)
        if journal.mishap:
            journal.mishap.closed(name)

    def _see_elsewhere(self, call: Call, path: Path) -> None:
        elsewhere = self._journal.run.written_elsewhere
        is_output = call.opens_to_write and not call.failed and len(elsewhere) < _MOST_ELSEWHERE
        if is_output and not re.search(r"^/(dev|proc|sys)/|/__pycache__/|^[^/]", str(path)):
            elsewhere.append(str(path))
