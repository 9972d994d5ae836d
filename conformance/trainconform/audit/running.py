"""Runs the command once, in a process that has no other children, and ends all that it started."""

import errno
import os
import select
import signal
import subprocess
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from trainconform.audit.mishaps import FullDisk, Mishap, ReadOnlyFolder
from trainconform.audit.request import OUT, Request
from trainconform.audit.runs import FOLDER, Run
from trainconform.audit.states import State, Store, files_under
from trainconform.audit.watching.journal import Journal
from trainconform.audit.watching.python_hook import PythonWatcher
from trainconform.audit.watching.system_calls import SystemCallWatcher
from trainconform.errors import UsageError
from trainconform.faults import disk, strace
from trainconform.harness import processes
from trainconform.harness.waiting import TICK, Countdown

_OUTPUT_BYTES = 1 << 20
_LOG_BYTES = 1 << 20
# What a command leaves running may be finishing a save, or may be a server that never ends.
_GRACE_SECONDS = 2.0


@dataclass(frozen=True)
class Order:
    start: State
    seconds: float
    resume: bool = False
    """With the resume arguments."""
    record: bool = False
    """Keep the folder's state after each operation."""
    mishap: Mishap | None = None


class Runner:
    def __init__(self, request: Request, folder: Path, control: int) -> None:
        """A run is given up with EOFError if `control` becomes readable."""
        self._request = request
        self._folder = folder
        self._control = control
        self._root, self._temporary = folder / "run", folder / "tmp"
        self._temporary.mkdir(parents=True)
        self._store = Store(self._root, folder / "store")

    def run(self, order: Order) -> Run:
        self._store.restore(order.start)
        if not order.start:
            (self._root / FOLDER).mkdir()
        run = Run(self._root, self._store.take())
        journal = Journal(run, self._root, self._temporary, self._store, order.mishap)
        watcher_class = PythonWatcher if strace.why_unavailable() else SystemCallWatcher
        began = time.monotonic()
        with closing(watcher_class(journal, self._folder, order.record)) as watcher:
            try:
                with closing(_Output()) as output:
                    self._watch(self._start(order, watcher, output), watcher, output, order, run)
            finally:
                processes.end_descendants()
            run.seconds, run.output = time.monotonic() - began, output.text()
            watcher.finish()
        if order.mishap and run.struck_at is None and run.status and os.strerror(errno.EFBIG) in run.output:
            # Without strace, native code that removes its draft leaves only this sign.
            run.struck_at = len(run.operations)
        self._collect(run, whole=order.record or self._request.keep)
        return run

    def _start(
        self, order: Order, watcher: PythonWatcher | SystemCallWatcher, output: "_Output"
    ) -> subprocess.Popen[bytes]:
        words = [*self._request.command, *(self._request.resume_args if order.resume else ())]
        arguments = [word.replace(OUT, str(self._root / FOLDER)) for word in words]
        environment = os.environ | {"TMPDIR": str(self._temporary), "PYTHONUNBUFFERED": "1"}
        if order.mishap:
            # A bytecode file that the fault cut would trip every later run.
            environment["PYTHONDONTWRITEBYTECODE"] = "1"
        arguments = watcher.wrap(arguments, environment)

        def prepare_child() -> None:
            watcher.prepare_child()
            _prepare_for(order.mishap)

        try:
            return subprocess.Popen(
                arguments,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output.writer,
                stderr=output.writer,
                start_new_session=True,
                preexec_fn=prepare_child,
            )
        except OSError as error:
            raise UsageError(f"the command cannot start: {arguments[0]!r}: {error.strerror}") from None

    def _watch(
        self,
        child: subprocess.Popen[bytes],
        watcher: PythonWatcher | SystemCallWatcher,
        output: "_Output",
        order: Order,
        run: Run,
    ) -> None:
        deadline = Countdown(order.seconds)
        while not deadline.expired():
            # Asked first: all that a process wrote before its end is then readable.
            has_ended = child.poll() is not None
            is_ending = has_ended or run.status is not None
            sources = [self._control, watcher.fileno(), output.reader]
            ready = select.select(sources, [], [], 0.002 if is_ending else TICK)[0]
            if self._control in ready:
                raise EOFError
            if output.reader in ready:
                output.attend()
            if watcher.fileno() in ready:
                watcher.attend()
            status = child.returncode if has_ended and not ready else watcher.status
            if run.status is None and status is not None:
                run.status, deadline = status, Countdown(_GRACE_SECONDS)
            if has_ended and not ready and not processes.living_descendants():
                return

    def _collect(self, run: Run, whole: bool) -> None:
        matches = [path for glob in self._request.globs for path in (self._root / FOLDER).glob(glob)]
        # A result may be a link to the last checkpoint.
        targets = {
            str(path.relative_to(self._root)): Path(os.path.realpath(path)) for path in sorted(matches)
        }
        sources = {
            name: str(path.relative_to(self._root))
            for name, path in targets.items()
            if path.is_relative_to(self._root)
        }
        prefixes = tuple(f"{source}/" for source in sources.values())
        run.end = self._store.take(
            lambda name, size: whole or size < _LOG_BYTES or f"{name}/".startswith(prefixes)
        )
        run.results = {
            name + inner.removeprefix(source): entry
            for name, source in sources.items()
            for inner, entry in files_under(run.end, source).items()
        }


def _prepare_for(mishap: Mishap | None) -> None:
    if isinstance(mishap, ReadOnlyFolder):
        disk.deny_overriding_permissions()
    elif isinstance(mishap, FullDisk):
        disk.prepare_size_limit(on_hit=None)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)


class _Output:
    """A pipe, since a limit on file size would hit a file. Of long output it keeps both ends."""

    def __init__(self) -> None:
        self.reader, self.writer = os.pipe()
        self._data = bytearray()

    def attend(self) -> None:
        self._data += os.read(self.reader, 1 << 16)
        if len(self._data) > 3 * _OUTPUT_BYTES:
            del self._data[_OUTPUT_BYTES:-_OUTPUT_BYTES]

    def text(self) -> str:
        return self._data.decode(errors="replace")

    def close(self) -> None:
        os.close(self.reader)
        os.close(self.writer)
