"""Running this folder's scripts on real ranks."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

TESTS = Path(__file__).parents[2]


def command(ranks, *arguments):
    mpiexec = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    return [*([mpiexec, "-n", str(ranks)] if ranks > 1 else []), sys.executable, *map(str, arguments)]


def environment(**more):
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1", **more}


def launch(ranks, *arguments, timeout=300, **more_environment):
    return subprocess.run(
        command(ranks, *arguments),
        env=environment(**more_environment),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def shared_memory_of(pid):
    """MPICH's files that a rank has mapped, which a killed job leaves behind."""
    maps = getattr(psutil.Process(pid), "memory_maps", list)()
    return {Path(each.path) for each in maps if each.path.startswith("/dev/shm/mpich_")}
