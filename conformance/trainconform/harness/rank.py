"""The life of one rank: join the others, do each task in step with them, and end as a script does."""

import atexit
import faulthandler
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from trainconform.backend import Backend, ParallelPart, World
from trainconform.backend.part import AdapterError
from trainconform.harness import child, link, processes, shared_memory, waiting
from trainconform.harness.loading import Target, load_backend

SOCKET = "monitor"
SPEC_FILE = "spec"


@dataclass(frozen=True)
class RankContext:
    """What a task gets."""

    part: ParallelPart
    rank: int
    size: int


@dataclass(frozen=True)
class Task:
    """Each rank calls `function(context, *arguments)`. Equal tasks are taken to give equal results."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Launch:
    size: int
    tasks: tuple[Task, ...]
    spare_tasks: tuple[Task, ...] = ()
    """Done next, to save a later launch. They get little time, and their failure counts for nothing."""
    finale: Task | None = None
    """Done last, under the framework's launcher, with nothing to catch what it raises."""
    timeout: int | None = None
    """For `ParallelPart.set_timeout`. The finale then does without a launcher, if there is none."""
    hung_rank: int | None = None
    """The one that the finale hangs. Only a launcher can end it."""
    settle: float = 0.0
    """Once a rank has failed or died, the others go on until they have made no progress for so long."""


@dataclass(frozen=True)
class RankSpec:
    """All that a rank needs, even one that is no fork."""

    launch: Launch
    world: World
    target: Target
    device: str
    hang_timeout: float
    shared_memory_ledger: Path
    log: Path


_monitor: socket.socket


def meet() -> list[int]:
    """Wait for all ranks, without the framework's help. Returns their process ids."""
    link.send(link.MessageKind.MEET, os.getpid())
    answer = b""
    while not answer.endswith(b"\n"):
        if not (more := _monitor.recv(1024)):
            os._exit(1)
        answer += more
    return [int(word) for word in answer.split()]


def run_script(folder: str, rank: int | None) -> None:
    """The whole of a rank's script. `folder` is the launch's."""
    os.chdir(folder)
    spec: RankSpec = pickle.loads(Path(SPEC_FILE).read_bytes())
    waiting.hang_timeout, child.log_path = spec.hang_timeout, spec.log
    processes.print_stack_on_crash()
    faulthandler.register(child.DUMP_STACKS)

    def load() -> Backend:
        with processes.collecting_seldom():
            return load_backend(spec.target, spec.device)[0]

    _run(spec, load, rank)


def run_fork(spec: RankSpec, backend: Backend, rank: int | None) -> int:
    try:
        _run(spec, lambda: backend, rank)
        exit_as_python_does()
    except BaseException:
        sys.excepthook(*sys.exc_info())
        return 1
    finally:
        processes.flush_output()
    return 0


def exit_as_python_does() -> None:
    """A fork skips both of these, and a framework may count on them to finish its last save."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()


def parallel_part(backend: Backend) -> ParallelPart:
    part = backend.parallel()
    if not isinstance(part, ParallelPart):
        raise AdapterError(f"parallel() must return a ParallelPart; found {type(part).__name__}")
    return part


def _run(spec: RankSpec, load: Callable[[], Backend], rank: int | None) -> None:
    global _monitor
    _monitor = socket.socket(socket.AF_UNIX)
    # By a relative path, since an absolute one may be too long for a socket.
    _monitor.connect(SOCKET)
    link.connect(_monitor)
    context: RankContext

    def join() -> int:
        nonlocal context
        backend = load()
        backend.start()
        part = parallel_part(backend)
        if spec.launch.timeout:
            part.set_timeout(spec.launch.timeout)
            meet()  # or it would have to cover the slowest rank's imports
        context = RankContext(part, part.join(spec.world, rank), spec.world.size)
        if type(context.rank) is not int:
            raise AdapterError(f"join() must return the rank, an int; found {context.rank!r}")
        return context.rank

    _do(join, spec)
    for task in (*spec.launch.tasks, *spec.launch.spare_tasks):
        _do(partial(task.function, context, *task.arguments), spec)
    meet()
    if finale := spec.launch.finale:
        finale.function(context, *finale.arguments)
    context.part.leave()


def _do(action: Callable[[], Any], spec: RankSpec) -> None:
    meet()
    reply = child.answer(action)
    shared_memory.record_mapped(os.getpid(), spec.shared_memory_ledger)
    processes.flush_output()
    child.send_reply(reply)
    # If this rank left, the others' complaints about that could be taken for the cause.
    while reply.failure is not None:
        signal.pause()
