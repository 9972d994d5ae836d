"""Imports the job's libraries once, and then forks for each run.

This all happens during Python's startup. Each child returns from here, and the interpreter goes on to run the
script as it always does.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib
import json
import os
import socket
import stat
import sys
import threading
from typing import TYPE_CHECKING, Any

from .channel import disconnect
from .imports import origin_of

if TYPE_CHECKING:
    from .warm_rank import RankServer

_PR_SET_PTRACER = 0x59616D61


def serve(descriptor: int, rank_server: RankServer | None) -> None:
    """Returns only in a child."""
    descriptors = _fork_on_request(descriptor)
    if rank_server:
        rank_server.take_over(descriptors[0])
    # As in a new process. Python's own generator does this at every fork.
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        generator.seed()


def _fork_on_request(descriptor: int) -> list[int]:
    """In a child, it returns the request's descriptors after the first, which is for the output."""
    with socket.socket(fileno=descriptor) as control:
        with open(control.recv(4096), encoding="utf-8") as file:  # noqa: PTH123
            imports = json.load(file)
        _import_all(imports["libraries"])
        is_usable = _same_files(imports["origins"]) and _is_safe_to_fork(descriptor)
        sys.stdout.flush()
        sys.stderr.flush()
        control.send(b"ready" if is_usable else b"unusable")
        # Otherwise each child's collector would touch, and so copy, every page.
        gc.collect()
        gc.freeze()
        while True:
            message, descriptors, _, _ = socket.recv_fds(control, 1 << 20, 2)
            if not message:
                os._exit(0)
            if (pid := os.fork()) == 0:
                _become_a_run(json.loads(message), descriptors[0])
                control.send(str(os.getpid()).encode())
                if not control.recv(16):  # until the recorder has attached
                    os._exit(1)
                return descriptors[1:]
            for each in descriptors:
                os.close(each)
            os.waitpid(pid, 0)


def _import_all(libraries: list[tuple[str, dict[str, str]]]) -> None:
    original, borrowed = dict(os.environ), set()
    for name, variables in libraries:
        for key, value in variables.items():
            if key in borrowed or os.environ.get(key) == original.get(key):
                os.environ[key] = value
                borrowed.add(key)
        if name not in sys.modules:
            # The job meets the same error itself.
            with contextlib.suppress(Exception):
                importlib.import_module(name)
    # The script sets them again, and may look at them first.
    for key in borrowed:
        os.environ.pop(key, None)
    os.environ.update({key: original[key] for key in borrowed & original.keys()})


def _same_files(origins: dict[str, str]) -> bool:
    """The script's folder is not yet on `sys.path`, and one of its modules may shadow a library."""
    return all(origin_of(name) == origin for name, origin in origins.items() if origin and origin_of(name))


def _is_safe_to_fork(control: int) -> bool:
    """A child would lack a library's threads, and would share its connections and devices."""
    disconnect()
    for descriptor in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
        with contextlib.suppress(OSError):
            mode, target = os.fstat(descriptor).st_mode, os.readlink(f"/proc/self/fd/{descriptor}")  # noqa: PTH115
            is_device = stat.S_ISCHR(mode) and target not in ("/dev/null", "/dev/urandom", "/dev/random")
            if descriptor > 2 and descriptor != control and (stat.S_ISSOCK(mode) or is_device):
                return False
    return threading.active_count() == 1


def _become_a_run(request: dict[str, Any], output: int) -> None:
    os.setsid()
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    os.chdir(request["cwd"])
    os.environ.update(request["environment"])
    sys.dont_write_bytecode = bool(os.environ.get("PYTHONDONTWRITEBYTECODE"))
    sys.argv += request["arguments"]
    sys.orig_argv += request["arguments"]
    ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(request["tracer"]), 0, 0, 0)
