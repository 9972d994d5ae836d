"""Warm starts: a run is a fork of the command's own Python, which has already imported its libraries."""

import json
import os
import re
import select
import socket
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path, PurePath

import psutil

from trainconform.audit import agent
from trainconform.audit.agent import warm_rank
from trainconform.audit.record.workspace import Workspace
from trainconform.audit.runs import SCRATCH_PREFIX, CommandRun, Imports, WarmRank, WarmStart
from trainconform.faults import disk
from trainconform.harness.waiting import TICK, Deadline

_INSTALLED = re.compile(r"/(site|dist)-packages/")
_STANDARD = re.compile(r"/lib(64)?/python3\.\d+t?/")


class WarmStartFailed(Exception):
    """The command must be started anew for each run."""


def warm_start_for(run: CommandRun) -> WarmStart | None:
    """None if warm starts cannot work, or would save nothing."""
    if run.history.partial:
        return None
    started = next((each for each in run.events if each.kind == "python"), None)
    is_main = started and started.pid == run.history.main_thread
    is_plain = started and is_main and _is_plain_python(run.arguments, started.data)
    command = _imports_of(run, run.history.main_thread) if is_plain else None
    found = [(each.data, _imports_of(run, each.pid)) for each in run.events if each.kind == "rank"]
    ranks: dict[int, WarmRank] = {}
    for (rank, words, variables), imports in found:
        # A rank may run several programs. The one that trains imports the most.
        most = len(ranks[rank].imports.libraries) if rank in ranks else -1
        if words and imports and len(imports.libraries) > most:
            ranks[rank] = WarmRank(words, variables, imports)
    return WarmStart(command, ranks, run.local_root) if command or ranks else None


def _imports_of(run: CommandRun, pid: int) -> Imports | None:
    found = [each.data for each in run.events if each.kind == "import" and each.pid == pid]
    origins = {name: origin for name, origin, _ in found if origin}
    if not any(map(_INSTALLED.search, origins.values())):
        return None
    # The user's own modules run anew each time, since they may read the arguments or the checkpoint.
    packages = {name for name, path in origins.items() if _INSTALLED.search(path) or _STANDARD.search(path)}
    libraries = [
        (name, {key: value for key, value in variables.items() if SCRATCH_PREFIX not in value})
        for name, _, variables in found
        if name.partition(".")[0] in packages and not name.endswith(".__main__") and name != warm_rank.MPI
    ]
    return Imports(libraries, origins)


def _is_plain_python(command: Sequence[str], seen: Sequence[str]) -> bool:
    """Whether the command is Python or a Python script. A fork would skip whatever a wrapper does."""
    program = PurePath(command[0]).name
    if program.startswith("python"):
        return list(seen[1:]) == list(command[1:])
    script, *arguments = seen[-len(command) :] or [""]
    return PurePath(script).name == program and arguments == list(command[1:])


class WarmProcess:
    """The audit's end of `agent.fork_server`."""

    def __init__(self, arguments: list[str], environment: dict[str, str], cwd: Path) -> None:
        self.output = b""
        """What the imports printed."""
        self._control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            self._child = subprocess.Popen(
                arguments,
                cwd=cwd,
                env=environment | {agent.FORK_SERVER: str(theirs.fileno())},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                # It takes effect at an exec, which a fork does not make.
                preexec_fn=disk.deny_overriding_permissions,
            )
        self.process = psutil.Process(self._child.pid)

    def load(self, imports: Imports, file: Path) -> None:
        file.write_text(json.dumps(vars(imports)), encoding="utf-8")
        with suppress(OSError):
            self._control.send(os.fsencode(file))

    def wait_until_loaded(self, timeout: float, on_tick: Callable[[], None]) -> None:
        assert self._child.stdout is not None
        deadline, output = Deadline(timeout), self._child.stdout.fileno()
        with suppress(OSError):
            while not deadline.expired():
                ready = select.select([self._control.fileno(), output], [], [], TICK)[0]
                on_tick()
                if output in ready and (data := os.read(output, 1 << 16)):
                    self.output += data
                elif self._control.fileno() in ready:
                    if self._control.recv(16) == b"ready":
                        return
                    break
        raise WarmStartFailed

    def fork(self, arguments: list[str], environment: dict[str, str], cwd: Path, *files: int) -> int:
        """The pid of a child that waits for `release`. The arguments and variables are added to its own.

        The first file takes its output. A rank also needs the socket on which it waits for its launcher.
        """
        request = {"arguments": arguments, "environment": environment, "cwd": str(cwd), "tracer": os.getpid()}
        try:
            socket.send_fds(self._control, [json.dumps(request).encode()], files)
            self._control.settimeout(60)
            return int(self._control.recv(32))
        except (OSError, ValueError):
            raise WarmStartFailed from None

    def release(self) -> None:
        self._control.send(b"go")

    def close(self) -> None:
        self._control.close()
        self._child.kill()
        self._child.wait()
        assert self._child.stdout is not None
        self._child.stdout.close()


class WarmProcesses:
    """A worker's fork servers: one for the command if that is Python, and one for each rank."""

    def __init__(self) -> None:
        self.command: WarmProcess | None = None
        self.ranks: dict[int, WarmProcess] = {}

    @property
    def all(self) -> list[WarmProcess]:
        return [*filter(None, [self.command]), *self.ranks.values()]

    def start(
        self,
        warm: WarmStart,
        arguments: list[str],
        environment: dict[str, str],
        space: Workspace,
        folder: Path,
    ) -> None:
        """They import in parallel."""
        if warm.command:
            self.command = WarmProcess(arguments, environment, space.cwd)
            self.command.load(warm.command, folder / "imports.json")
        for rank, each in warm.ranks.items():
            words = [word.replace(str(warm.root), str(space.root)) for word in each.command]
            variables = {
                key: value.replace(str(warm.root), str(space.root))
                for key, value in each.variables.items()
                if key not in (agent.CHANNEL, *space.store_variables)
                and (SCRATCH_PREFIX not in value or str(warm.root) in value)
            }
            self.ranks[rank] = WarmProcess(
                words, environment | variables | {agent.RANK_SERVER: "1"}, space.cwd
            )
            self.ranks[rank].load(each.imports, folder / f"imports-{rank}.json")

    def close(self) -> None:
        for each in self.all:
            each.close()
        self.command, self.ranks = None, {}
