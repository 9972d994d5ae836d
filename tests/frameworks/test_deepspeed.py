"""The adapter and the reproductions keep DeepSpeed out of /dev/shm and out of the user's home."""

import os
import signal
import subprocess
import sys

import pytest

from trainconform.harness import shared_memory
from verdicts import COMMAND, TESTS

pytestmark = pytest.mark.deepspeed

# With no suite around it, which would free a dead rank's shared memory.
KILLED_RANK = """
import os, signal, sys
from pathlib import Path
from unittest.mock import Mock
from trainconform.adapters.deepspeed import DeepspeedBackend
from trainconform.backend import Plan, World

part = DeepspeedBackend().parallel()
part.join(World(2, Path.cwd(), ()), int(sys.argv[1]))
part.trainer().train(Plan(directory="run", steps=2, save_every=2), Mock(is_timed=False))
part.leave()
Path(f"maps{sys.argv[1]}").write_text(Path("/proc/self/maps").read_text())
os.kill(os.getpid(), signal.SIGKILL)
"""


def buffers():
    return {path for path in shared_memory.present() if "deepspeed" in path.name}


@pytest.fixture
def environment(tmp_path):
    """With an empty home, where all caches would go. The test must leave nothing there or in /dev/shm."""
    (home := tmp_path / "home").mkdir()
    older = buffers()
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("XDG_", "TORCH_", "TRITON_"))
    }
    yield kept | {"HOME": str(home)}
    assert list(home.iterdir()) == []
    assert buffers() <= older


def test_ranks_that_are_killed_leave_nothing(environment, tmp_path):
    commands = [[sys.executable, "-c", KILLED_RANK, rank] for rank in "01"]
    ranks = [subprocess.Popen(command, cwd=tmp_path, env=environment) for command in commands]
    try:
        assert [rank.wait(600) for rank in ranks] == [-signal.SIGKILL] * 2
    finally:
        for rank in ranks:
            rank.kill()
    assert (tmp_path / "run" / "latest").read_text() == "global_step2"
    for rank in "01":
        assert str(shared_memory.FOLDER) not in (tmp_path / f"maps{rank}").read_text()


@pytest.mark.parametrize(
    "command",
    [
        [*COMMAND, "run", "deepspeed", "--select", "parallel.reshard", "--require-all"],
        [sys.executable, TESTS.parent / "reproductions" / "deepspeed" / "strict.py", "crash.bit-flip"],
    ],
    ids=["the suite, with the converter", "a reproduction"],
)
def test_a_run_leaves_nothing(command, environment, tmp_path):
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
