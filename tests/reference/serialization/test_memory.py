"""A save needs under 10% of the state in extra memory, and a load the state plus 10%."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the kernel's high-water mark")
def test_peak_memory_is_within_its_limits():
    script = Path(__file__).parents[3] / "perf" / "peak_memory.py"
    run = subprocess.run([sys.executable, script, "64"], capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.count("%") == 15
