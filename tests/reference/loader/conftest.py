import os
import signal
import subprocess
import sys
import textwrap

import pytest

import trainref
from trainref import autotune


@pytest.fixture(autouse=True)
def fresh_settings(monkeypatch):
    monkeypatch.setattr(autotune, "_settings", {})
    trainref.seed(0)


@pytest.fixture
def start_script(tmp_path):
    """Runs code as __main__, in a process group of its own that is gone after the test."""
    started = []

    def start(code):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(code))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen([sys.executable, script], text=True, start_new_session=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        with process:
            pass
