"""Lets forks, which have imported the framework already, be the workers that multiprocessing spawns (Linux).

Each is forked from a copy of the child as it was before its device started, so it inherits nothing from the
job. multiprocessing starts a placeholder, whose place the fork takes.
"""

import atexit
import multiprocessing.spawn
import multiprocessing.util
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from trainconform.harness import link, placeholders, processes
from trainconform.harness.rank import exit_as_python_does

# multiprocessing starts its resource tracker and its fork server with this program too.
_PYTHON = """\
#!/bin/sh
case "$*" in *--multiprocessing-fork) exec {python} -S {script} "$@" ;; esac
exec {python} "$@"
"""

_placeholder = ""


def prepare_forks() -> None:
    """Call it in a child, before the device starts. Where it cannot be done, `as_forks` does nothing."""
    global _placeholder
    python, script = (Path(f"spawn-{os.getpid()}{suffix}").absolute() for suffix in ("", ".py"))
    quoted = {"python": shlex.quote(sys.executable), "script": shlex.quote(str(script))}
    python.write_bytes(os.fsencode(_PYTHON.format(**quoted)))
    python.chmod(0o700)
    if sys.platform == "linux" and os.access(python, os.X_OK):
        script.write_text(placeholders.SCRIPT.format(started=os.devnull, folder=str(script.parent)), "utf-8")
        placeholders.fork_on_demand(_run_worker)
        _placeholder = str(python)


@contextmanager
def as_forks() -> Iterator[None]:
    """After `prepare_forks`, the workers that are spawned in here are forks."""
    usual = multiprocessing.spawn.get_executable()
    if _placeholder:
        multiprocessing.spawn.set_executable(_placeholder)
    try:
        yield
    finally:
        if _placeholder:
            multiprocessing.spawn.set_executable(usual)


def _run_worker() -> int:
    link.disconnect()
    # As a new Python would have them. A fork reseeds `random` by itself.
    np.random.seed()
    atexit.register(multiprocessing.util._exit_function)  # type: ignore[attr-defined]
    *_, code, flag = sys.argv
    sys.argv[:] = ["-c", flag]
    try:
        exec(code, {"__name__": "__main__"})
    except SystemExit as ending:
        return int(ending.code or 0)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        exit_as_python_does()
        processes.flush_output()
    return 1
