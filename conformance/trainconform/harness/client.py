"""The suite's end of the harness: starts the server, and sends it jobs."""

import contextlib
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainconform.errors import UsageError
from trainconform.harness import processes
from trainconform.harness.child import Job
from trainconform.harness.loading import BackendInfo, Target, load_backend
from trainconform.harness.server import Greeting
from trainconform.harness.supervisor import SET_UP_FACTOR, Ending, read_tail
from trainconform.harness.verdict import Crash
from trainconform.harness.waiting import TICK, Deadline

_SERVE = """
import sys
descriptor, *sys.path[:] = sys.argv[1:]
del sys.argv[1:]
from trainconform.harness.server import serve
serve(int(descriptor))
"""
# The models are tiny. Thread pools would only slow them, and do not survive a fork.
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
# Frameworks put sockets in the temporary folder, and a socket's path has room for about 100 bytes.
_LONGEST_TMPDIR = 50
_SECONDS_TO_CLEAN_UP = 5
_SECONDS_TO_START_PYTHON = 10


@dataclass(frozen=True)
class StoreAccess:
    kind: str
    environment: Mapping[str, str]
    """It replaces ours. Clients read it as they are imported, so the server starts with it."""


class Server:
    """One server process and its scratch folder."""

    def __init__(
        self,
        target: Target,
        device: str,
        hang_timeout: float,
        preload: bool,
        store: StoreAccess | None,
        warms_up: bool,
    ) -> None:
        own_folder = [] if target.module.startswith("trainconform.") else [str(Path.cwd())]
        import_path = [str(Path(entry).absolute()) for entry in sys.path]
        self.scratch = Path(tempfile.mkdtemp(prefix="trainconform-")).resolve()
        self._serving = False
        self._connection, theirs = multiprocessing.Pipe()
        environment = {**_ONE_THREAD, **(store.environment if store else os.environ)}
        if len(os.fsencode(self.scratch)) <= _LONGEST_TMPDIR:
            (self.scratch / "tmp").mkdir()
            environment["TMPDIR"] = str(self.scratch / "tmp")
        with theirs, (self.scratch / "server.log").open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _SERVE, str(theirs.fileno()), *import_path],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env=environment,
            )
        try:
            kind = store.kind if store else ""
            greeting = Greeting(
                target, device, own_folder + import_path, self.scratch, preload, kind, warms_up
            )
            self.info: BackendInfo | None = self._greet(greeting, hang_timeout)
        except BaseException:
            self.close()
            raise
        self._serving = True

    def _greet(self, greeting: Greeting, hang_timeout: float) -> Any:
        deadline = Deadline(_SECONDS_TO_START_PYTHON + SET_UP_FACTOR * hang_timeout)
        try:
            self._connection.send(greeting)
            while not self._connection.poll(TICK):
                if deadline.expired():
                    raise UsageError(f"{greeting.target} was not loaded after {deadline.seconds:g} s")
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            fate = processes.describe_exit(self._process.wait())
            output = read_tail(self.scratch / "server.log")
            raise UsageError(f"the process that loaded {greeting.target} {fate}\n{output}".strip()) from None
        if isinstance(answer, UsageError):
            raise answer
        return answer

    def run(self, job: Job) -> Ending:
        child = None
        try:
            self._connection.send(job)
            child = self._connection.recv()
            ending: Ending = self._connection.recv()
        except (EOFError, ConnectionError):
            if child is not None:
                processes.kill_group(child)
            fate = processes.describe_exit(self._process.wait())
            raise Crash(f"the process that supervises the adapter {fate}") from None
        return ending

    def close(self) -> None:
        self._connection.close()
        if self._serving:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_SECONDS_TO_CLEAN_UP)
        if self._process.returncode is None:
            processes.kill_group(self._process.pid)
            self._process.wait()
        shutil.rmtree(self.scratch, ignore_errors=True)


class ForkServerClient:
    """Runs one backend's jobs, one at a time. A server that is lost is replaced."""

    def __init__(
        self,
        target: Target,
        device: str,
        hang_timeout: float,
        store: StoreAccess | None = None,
        warms_up: bool = False,
    ) -> None:
        self._store, self._warms_up = store, warms_up
        self.hang_timeout = hang_timeout
        self.controls: dict[object, Any] = {}
        """Control runs that have passed, which later clauses share."""
        self.last_output = ""
        """The end of what the latest child printed."""
        self.target = target
        self._server: Server | None = Server(target, device, hang_timeout, True, store, warms_up)
        assert self._server.info is not None
        self.info = self._server.info
        if not self.info.fork_safe:
            self.close()

    def _running_server(self) -> Server:
        if self._server is None:
            self._server = Server(
                self.target,
                self.info.device,
                self.hang_timeout,
                self.info.fork_safe,
                self._store,
                self._warms_up,
            )
        return self._server

    @property
    def scratch(self) -> Path:
        """A folder that lasts as long as the server."""
        return self._running_server().scratch

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="", dir=self.scratch))

    def run(self, job: Job) -> Ending:
        try:
            ending = self._running_server().run(job)
        except BaseException:
            # After an interrupt, too, we no longer know where the conversation stands.
            self.close()
            raise
        self.last_output = ending.output
        return ending

    def close(self) -> None:
        server, self._server = self._server, None
        if server is not None:
            server.close()


class GuestClient(ForkServerClient):
    """Runs the jobs of one of the host's `BackendInfo.guests`, in the host's server."""

    def __init__(self, target: Target, host: ForkServerClient) -> None:
        self._host = host
        self.target, self.hang_timeout, self.controls, self.last_output = target, host.hang_timeout, {}, ""
        job = Job(_declarations, (target, host.info.device), self.new_folder(), self.hang_timeout)
        reply = host.run(job).reply
        answer = reply and pickle.loads(reply).value
        if not isinstance(answer, BackendInfo):
            raise answer or UsageError(f"{target} could not be loaded\n{host.last_output}".strip())
        self.info = answer

    def _running_server(self) -> Server:
        return self._host._running_server()

    def run(self, job: Job) -> Ending:
        return super().run(replace(job, guest=self.target))

    def close(self) -> None:
        self._host.close()


def _declarations(_start: object, target: Target, device: str) -> BackendInfo | UsageError:
    try:
        return load_backend(target, device)[1]
    except UsageError as error:
        return error
