"""`new-backend`, and its guide."""

import os
import re
import subprocess
import sys
from dataclasses import fields

import pytest

from trainconform.backend import Plan
from verdicts import COMMAND, TESTS, trainconform


@pytest.mark.slow
def test_the_package_installs_and_gives_the_backend_its_name(tmp_path):
    assert trainconform("new-backend", "mine", cwd=tmp_path).returncode == 0
    # Into a folder of this test's, so that the environment stays as it is.
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--target", "site", "./trainconform-mine"]
    subprocess.run(install, cwd=tmp_path, check=True)
    command = [*COMMAND, "run", "mine", "--select", "trainer", "--html", "mine.html"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), *sys.path])}
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert re.search(r"pass +trainer.trigger-interval", output)
    assert "still drives trainref" in (tmp_path / "mine.html").read_text()


def test_the_guide_names_each_field_that_a_trainer_may_support():
    guide = (TESTS.parent / "docs/adapters.md").read_text()
    # The suite's dataset acts on these.
    elsewhere = {"samples", "data_seed", "augment"}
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
