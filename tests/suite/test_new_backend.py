"""`new-backend`, and the guide's commands."""

import os
import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from trainconform.backend import Plan
from verdicts import TESTS, trainconform


@pytest.mark.slow
def test_the_guides_commands_work(tmp_path):
    commands = "".join(
        re.findall(r"```sh\n(.*?)```", (TESTS.parent / "docs/new-backend.md").read_text(), re.DOTALL)
    )
    # Into a folder of this test's, so that the environment stays as it is.
    install = "pip install -e ./trainconform-mine pytest\n"
    assert install in commands
    commands = commands.replace(install, "python -m pip install --quiet --target site ./trainconform-mine\n")
    paths = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(tmp_path / "site"),
    }
    done = subprocess.run(
        ["sh", "-ec", commands], cwd=tmp_path, env=os.environ | paths, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"pass +snapshot.keeps-newest", done.stdout)
    assert re.search(r"pass +trainer.trigger-interval", done.stdout)
    assert "still drives trainref" in (tmp_path / "mine.html").read_text()


def test_the_guide_names_each_field_that_a_trainer_may_support():
    guide = (TESTS.parent / "docs/new-backend.md").read_text()
    # The suite's dataset acts on the first three, and graph mode is in the protocol's page.
    elsewhere = {"samples", "data_seed", "augment", "graph"}
    assert {field.name for field in fields(Plan) if f"`{field.name}`" not in guide} == elsewhere


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("../up", "letters and digits"),
        ("9lives", "letters and digits"),
        ("Torch", "try it with `trainconform run torch`"),
        ("My_Net", "exists already"),
    ],
)
def test_a_bad_name_writes_nothing(tmp_path, name, words):
    (tmp_path / "trainconform-my-net").mkdir()
    done = trainconform("new-backend", name, cwd=tmp_path)
    assert (done.returncode, words in done.stderr) == (2, True)
    assert [path.name for path in tmp_path.rglob("*")] == ["trainconform-my-net"]
