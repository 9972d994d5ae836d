"""The process that imports an adapter once, and forks a child for each job.

It lives in its own session, out of reach of Ctrl-C, and cleans up when its connection closes. So
children and scratch files go even if the suite is killed.
"""

import contextlib
import gc
import importlib
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from trainconform.backend import Backend
from trainconform.errors import UsageError
from trainconform.harness import huge_pages, processes, shared_memory
from trainconform.harness.loading import Target, load_backend, warm_up
from trainconform.harness.supervisor import supervise


@dataclass(frozen=True)
class Greeting:
    """The first message to a server. It answers with a BackendInfo, None or a UsageError."""

    target: Target
    device: str
    import_path: list[str]
    scratch: Path
    preload: bool
    store: str
    warms_up: bool


def serve(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    control = Connection(descriptor)
    processes.print_stack_on_crash()
    processes.adopt_orphans()
    greeting: Greeting = control.recv()
    try:
        backend = _prepare(greeting, control)
        spared = processes.living_descendants()
        forks = greeting.scratch / "forks"
        shared_memory.ledger = greeting.scratch / "mapped"
        os.register_at_fork(after_in_child=lambda: _record_own_pid(forks))
        while True:
            job = control.recv()
            with _sweeping_up(forks, spared):
                chosen = _loading(job.guest, greeting) if job.guest else backend
                ending = supervise(job, chosen, control, greeting.scratch / "child.log")
            control.send(ending)
    except UsageError as error:
        with contextlib.suppress(ConnectionError):
            control.send(error)
    except (EOFError, ConnectionError):
        pass
    finally:
        processes.end_descendants()
        shutil.rmtree(greeting.scratch, ignore_errors=True)
    # Skip the framework's exit handlers: they may hang, and there is nothing left to save.
    os._exit(0)


def _record_own_pid(ledger: Path) -> None:
    # Not `open`, whose layers would copy many more of the server's pages into each fork.
    with contextlib.suppress(OSError):
        descriptor = os.open(ledger, os.O_WRONLY | os.O_APPEND)
        try:
            os.write(descriptor, b"%d\n" % os.getpid())
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def _sweeping_up(forks: Path, spared: set[psutil.Process]) -> Iterator[None]:
    """Afterwards, end all that the job started, and free the shared memory that it left."""
    for ledger in (forks, shared_memory.ledger):
        os.close(os.open(ledger, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666))
    older = shared_memory.names()
    try:
        yield
    finally:
        if processes.reap_children():
            if shared_memory.present(besides=older):
                for process in processes.living_descendants() - spared:
                    shared_memory.record_mapped(process.pid, shared_memory.ledger)
            processes.end_descendants(spared)
        if newer := shared_memory.present(besides=older):
            pids = forks.read_text().split()
            shared_memory.remove(path for path in newer if shared_memory.is_named_after(path, pids))
            shared_memory.remove(newer & shared_memory.recorded())


def _loading(target: Target, greeting: Greeting) -> Callable[[], Backend]:
    return lambda: load_backend(target, greeting.device, greeting.store)[0]


def _prepare(greeting: Greeting, control: Connection) -> Callable[[], Backend]:
    with processes.collecting_seldom():
        importlib.import_module("trainconform.clauses").prepare_for_forks()
    sys.path[:] = greeting.import_path
    if not greeting.preload:
        control.send(None)
        return _loading(greeting.target, greeting)
    # An import that hangs would never notice the connection closing.
    processes.die_with_parent()
    with processes.collecting_seldom():
        backend, info = load_backend(greeting.target, greeting.device, greeting.store)
        if greeting.warms_up and info.fork_safe:
            warm_up(backend, greeting.target)
            huge_pages.collapse_heap()
    processes.die_with_parent(False)
    # Or each child's collector would walk the whole framework, and so copy its pages.
    gc.freeze()
    control.send(info)
    return lambda: backend
