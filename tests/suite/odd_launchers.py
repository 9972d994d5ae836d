"""Parallel parts whose launcher fails."""

import sys
from pathlib import Path

from odd_ranks import backend_of

from plain.parallel import PlainParallel


def launched_by(*command):
    members = {"needs_launcher": True, "launch_command": lambda *_: command}
    return backend_of(type("Launched", (PlainParallel,), members))


Refuses = launched_by(sys.executable, "-c", "raise SystemExit('-----\\nNot as root.\\n\\nOr so.\\n-----')")
IsAbsent = launched_by("no-such-mpiexec")
IsKilled = launched_by("sh", "-c", "kill -KILL $$")


@backend_of
class LosesARank(PlainParallel):
    """Its rank's script begins, and dies before the harness hears from it."""

    needs_launcher = True

    def launch_command(self, world, script):
        (world.folder / "numpy.py").write_text("import os\nos._exit(4)\n")
        first = f"sys.path[:] = [{str(world.folder)!r}, "
        text = Path(script).read_text().replace("sys.path[:] = [", first)
        return [sys.executable, "-c", text]
