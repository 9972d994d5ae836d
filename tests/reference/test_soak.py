"""One job, killed again and again at random moments. `tox -e soak` makes it 1,000 kills."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

KILLS = int(os.environ.get("SOAK_KILLS", 25))


@pytest.mark.slow
def test_random_kills_lose_no_finished_save_and_change_no_bit(tmp_path):
    command = [sys.executable, Path(__file__).with_name("soak_job.py"), str(KILLS)]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    assert f"{KILLS} kills" in done.stdout
