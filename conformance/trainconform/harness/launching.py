"""Starts the ranks of one launch, from a child that never starts the device itself.

server --fork--> child (monitors) --fork, or the framework's launcher--> ranks
"""

import pickle
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from trainconform.backend import Missing, ParallelPart, Unsupported, World
from trainconform.backend.part import AdapterError
from trainconform.harness import child, network, placeholders, processes, rank, shared_memory, waiting
from trainconform.harness.loading import BackendInfo, Target
from trainconform.harness.rank import Launch, RankSpec
from trainconform.harness.rank_monitor import LaunchResult, RankMonitor

Poll = Callable[[], int | None]
"""A process's exit status, or None while it runs."""

_SCRIPT = """\
import sys

open({started!r}, "a").close()
sys.path[:] = {import_path!r}
from trainconform.harness.rank import run_script

run_script({folder!r}, {rank!r})
"""
_STARTED = Path("started")
"""Each rank's script makes it, first of all."""
_QUOTED_HEAD, _QUOTED_TAIL = 250, 150
_NO_PRIVATE_NETWORK = (
    "its ranks may listen on every interface, and this machine allows no private network for them; "
    "run as root, or allow user namespaces (`unshare -Urn ip link set lo up` must work)"
)


def launch_ranks(start: child.Start, launch: Launch, target: Target, info: BackendInfo) -> LaunchResult:
    """A child's job. Its working directory becomes the launch's folder."""
    # Before any import starts a thread.
    network.go_private()
    backend = start.unstarted()
    part = rank.parallel_part(backend)
    if not (network.is_private() or part.loopback_only):
        raise Missing(_NO_PRIVATE_NETWORK)
    if launch.timeout:
        part.set_timeout(launch.timeout)
    world = World(launch.size, Path("world").absolute(), network.free_ports(launch.size + 1))
    world.folder.mkdir()
    spec = RankSpec(
        launch, world, target, info.device, waiting.hang_timeout, shared_memory.ledger, child.log_path
    )
    Path(rank.SPEC_FILE).write_bytes(pickle.dumps(spec))
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(rank.SOCKET)
        listener.listen()
        spared = None
        can_fork = info.fork_safe and not launch.finale  # a fork does not end quite as a script does
        takes_places = can_fork and part.forks_under_launcher and sys.platform == "linux"
        if command := _launch_command(part, world, launch, placeholders.SCRIPT if takes_places else _SCRIPT):
            if takes_places:
                placeholders.start_forks(launch.size, partial(rank.run_fork, spec, backend, None))
            polls = [_spawn_launcher(command, launch.size)]
        elif can_fork:
            runs = [partial(rank.run_fork, spec, backend, index) for index in range(launch.size)]
            polls = [processes.Fork(run).poll for run in runs]
        else:
            polls = [_spawn([sys.executable, _write_script(_SCRIPT, index)]) for index in range(launch.size)]
            spared = launch.hung_rank
        awaited = [poll for index, poll in enumerate(polls) if index != spared]
        monitor = RankMonitor(launch, listener, lambda: _status(awaited), spared)
        return replace(monitor.watch(lambda: _check_claim(part)), has_launcher=bool(command))


def _write_script(template: str, index: int | None) -> str:
    path = Path("script.py" if index is None else f"script{index}.py").absolute()
    started = str(_STARTED.absolute())
    script = template.format(started=started, import_path=sys.path, folder=str(path.parent), rank=index)
    path.write_text(script, "utf-8")
    return str(path)


def _launch_command(part: ParallelPart, world: World, launch: Launch, template: str) -> Sequence[str]:
    """Empty if the suite is to start the ranks itself."""
    if not (part.needs_launcher or launch.finale):
        return ()
    try:
        command = part.launch_command(world, _write_script(template, None))
    except Unsupported:
        if launch.timeout and not part.needs_launcher:
            return ()
        raise
    if not (command and isinstance(command, list | tuple) and all(isinstance(word, str) for word in command)):
        raise AdapterError(f"launch_command() must return a list of strings; found {command!r}")
    return command


def _spawn(command: Sequence[str]) -> Poll:
    # A session of its own, since a launcher may signal its whole group.
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True).poll


def _spawn_launcher(command: Sequence[str], size: int) -> Poll:
    """One that ends with an error before any rank has begun has refused, and the backend was never tried."""
    processes.flush_output()
    earlier = child.log_path.stat().st_size
    try:
        launcher = _spawn(command)
    except OSError as error:
        raise Missing(f"the launcher {command[0]} cannot be started: {error.strerror}") from None

    def poll() -> int | None:
        status = launcher()
        if status is not None and status > 0 and not _STARTED.exists():
            said = _in_brief(child.log_path.read_bytes()[earlier:].decode(errors="replace"))
            raise Missing(f"the launcher refused to start {size} ranks, with status {status}: {said}")
        return status

    return poll


def _in_brief(output: str) -> str:
    """Open MPI gives the cause first, and a traceback gives it last."""
    text = " ".join(word for word in output.split() if word.strip("-=*\0"))
    if len(text) > _QUOTED_HEAD + _QUOTED_TAIL:
        return f"{text[:_QUOTED_HEAD]} ... {text[-_QUOTED_TAIL:]}"
    return text or "it gave no reason"


def _status(polls: Sequence[Poll]) -> int | None:
    """The first failure; 0 once all have ended well."""
    statuses = [poll() for poll in polls]
    return next(filter(None, statuses), None if None in statuses else 0)


def _check_claim(part: ParallelPart) -> None:
    if part.loopback_only and (found := network.exposed(processes.living_descendants())):
        raise AdapterError(f"{type(part).__name__}.loopback_only is set, but {'; '.join(found)}")
