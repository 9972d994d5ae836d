"""`new-backend`, and the guide's commands."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from verdicts import TESTS, trainconform


@pytest.mark.slow
def test_the_guides_commands_work(tmp_path):
    commands = "".join(
        re.findall(r"```sh\n(.*?)```", (TESTS.parent / "docs/new-backend.md").read_text(), re.DOTALL)
    )
    # Into a folder of this test's, so that the environment stays as it is.
    commands = commands.replace("pip install -e", "python -m pip install --quiet --target site")
    paths = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(tmp_path / "site"),
    }
    done = subprocess.run(
        ["sh", "-ec", commands], cwd=tmp_path, env=os.environ | paths, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"pass +snapshot.keeps-newest", done.stdout)
    assert "still drives trainref" in (tmp_path / "mine.html").read_text()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("../up", "letters and digits"),
        ("9lives", "letters and digits"),
        ("Torch", "already"),
        ("My_Net", "exists already"),
    ],
)
def test_a_bad_name_writes_nothing(tmp_path, name, words):
    (tmp_path / "trainconform-my-net").mkdir()
    done = trainconform("new-backend", name, cwd=tmp_path)
    assert (done.returncode, words in done.stderr) == (2, True)
    assert [path.name for path in tmp_path.rglob("*")] == ["trainconform-my-net"]
