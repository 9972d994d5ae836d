"""Starts `python -c` and `python -m` as forks of a Python that has already imported the suite.

Those imports take a second, which is ten times what most tests need after them. A loaded Python runs nothing
but imports itself, and each start is a new process, so one test leaves nothing behind for the next.

    test --request--> loaded Python --fork--> waiter (reports the exit status) --fork--> the new process
"""

import fcntl
import functools
import gc
import importlib
import os
import pickle
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from trainconform.harness import client

SERVER = ("trainconform.harness.server", "trainconform.judge")  # the judge imports every clause
COMMAND = ("trainconform.cli", "trainconform.runner")
# Python and its libraries read these as they load, so each set of values has a Python of its own.
_READ_AT_START = ("PYTHON", "LANG", "LC_", "LD_", "OMP_", "OPENBLAS_", "MKL_")
_LOAD = f"import sys; sys.path[0] = {str(Path(__file__).parent)!r}; import warm; warm._serve(*sys.argv[1:])"


class Process:
    """As much of `subprocess.Popen` as the tests and the harness use, for a Python that needs `modules`."""

    def __init__(
        self, modules, args, *, stdin, stdout, stderr, env, cwd=".", pass_fds=(), start_new_session=False
    ):
        assert args[0] == sys.executable and args[1] in ("-c", "-m") and stdin == subprocess.DEVNULL
        self.args, self.returncode = args, None
        descriptors = {1: stdout.fileno(), 2: stderr.fileno()} | {number: number for number in pass_fds}
        ours, theirs = socket.socketpair()
        with ours, theirs:
            socket.send_fds(_loaded(modules, env), [b"."], [theirs.fileno(), *descriptors.values()])
            self._line = ours.makefile("rwb", buffering=0)
            ours.sendall(
                pickle.dumps((args[1:], dict(env), Path(cwd).absolute(), [*descriptors], start_new_session))
            )
        self.pid = int(self._line.readline())

    def wait(self, timeout=None):
        if self.returncode is None:
            if not select.select([self._line], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._line:
                self.returncode = int(self._line.readline())
        return self.returncode


def servers(*modules):
    """A patch under which backends' servers are forks, of a Python that has imported `modules` too."""
    popen = functools.partial(Process, (*SERVER, *modules))
    return mock.patch.object(client, "subprocess", SimpleNamespace(**vars(subprocess) | {"Popen": popen}))


def run_command(args, *, cwd, timeout, env=os.environ):
    """`subprocess.run` with the output captured as text, for `python -m trainconform`."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        process = Process(COMMAND, args, stdin=subprocess.DEVNULL, stdout=out, stderr=err, env=env, cwd=cwd)
        try:
            process.wait(timeout)
        except subprocess.TimeoutExpired:
            os.kill(process.pid, signal.SIGKILL)
            process.wait()
            raise
        out.seek(0)
        err.seek(0)
        return subprocess.CompletedProcess(args, process.returncode, out.read(), err.read())


def _read_at_start(env):
    return {name: value for name, value in env.items() if name.startswith(_READ_AT_START)}


def _loaded(modules, env):
    return _load(modules, frozenset(_read_at_start(env).items()))


@functools.cache
def _load(modules, variables):
    """The socket of a new Python, which ends when the socket closes."""
    others = {name: os.environ[name] for name in os.environ.keys() - _read_at_start(os.environ)}
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-c", _LOAD, str(theirs.fileno()), *modules]
        environment = others | dict(variables)
        subprocess.run(
            command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], env=environment, check=True
        )
    return ours


def _serve(descriptor, *modules):
    for module in modules:
        importlib.import_module(module)
    if modules == COMMAND:
        servers().start()
        _loaded(SERVER, client._ONE_THREAD | os.environ)
    gc.freeze()
    if os.fork():
        os._exit(0)  # as a child, it would count as something that a test has left running
    with socket.socket(fileno=int(descriptor)) as requests:
        while True:
            _, received, _, _ = socket.recv_fds(requests, 1, 16)
            with suppress(ChildProcessError):
                os.waitpid(-1, os.WNOHANG)  # an earlier waiter
            if not received:
                return
            if os.fork() == 0:
                break
            for number in received:
                os.close(number)
    _start(*received)


def _start(line, *descriptors):
    with socket.socket(fileno=line) as line, line.makefile("rb") as request:
        args, env, cwd, numbers, new_session = pickle.load(request)
        if pid := os.fork():
            try:
                for number in descriptors:
                    os.close(number)
                line.sendall(b"%d\n" % pid)
                line.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            finally:
                os._exit(0)
    if new_session:
        os.setsid()
    _renumber(descriptors, numbers)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    _run(cwd, *args)


def _renumber(descriptors, numbers):
    # First out of the way, since one may have the number that another is to get.
    moved = [fcntl.fcntl(each, fcntl.F_DUPFD, max(*descriptors, *numbers) + 1) for each in descriptors]
    for each in descriptors:
        os.close(each)
    for each, number in zip(moved, numbers, strict=True):
        os.dup2(each, number)
        os.close(each)


def _run(cwd, flag, target, *arguments):
    sys.argv[:] = [flag, *arguments]
    if flag == "-m":
        sys.path[0] = str(cwd)
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = ""
        exec(target, {"__name__": "__main__"})
