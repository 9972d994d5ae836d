"""The examples, run as a user would."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import trainref
from reference.distributed.launching import launch

DIGITS = Path(__file__).parents[2] / "examples" / "digits.py"

# Runs the example, and kills it as it is about to put its tenth snapshot in place.
KILLED_DIGITS = f"""
import os, runpy, signal, sys
snapshots = []
def hook(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith(".pdz"):
        snapshots.append(arguments[1])
        if len(snapshots) == 10:
            os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(hook)
runpy.run_path({str(DIGITS)!r}, run_name="__main__")
"""


def run(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=600)


def outcome(out):
    lines = [json.loads(line) for line in (out / "log.jsonl").read_text().splitlines()]
    snapshots = {path.name: trainref.load(path)["main_params"] for path in out.glob("checkpoints/*.pdz")}
    return (
        [(line["epoch"], line["loss"], line["accuracy"]) for line in lines],
        {name: [value.numpy().tobytes() for value in state.values()] for name, state in snapshots.items()},
    )


@pytest.mark.slow
def test_digits_reaches_95_percent_and_survives_a_kill(tmp_path):
    pytest.importorskip("sklearn")
    options = ["--epochs", "20", "--out"]
    straight = run(DIGITS, *options, tmp_path / "straight")
    assert straight.returncode == 0, straight.stderr
    assert float(re.search(r"held-out accuracy: (\S+)%", straight.stdout)[1]) >= 95

    assert run("-c", KILLED_DIGITS, *options, tmp_path / "killed").returncode == -9
    resumed = run(DIGITS, *options, tmp_path / "killed")
    assert resumed.stderr.startswith(f"Resuming after iteration {9 * 34}, from ")
    assert outcome(tmp_path / "killed") == outcome(tmp_path / "straight")


@pytest.mark.mpi
@pytest.mark.slow
def test_digits_on_two_ranks_survives_a_killed_rank(tmp_path):
    options = [DIGITS.with_name("digits_parallel.py"), "--epochs", "20", "--out"]
    straight = launch(2, *options, tmp_path / "straight")
    assert straight.returncode == 0, straight.stderr
    assert float(re.search(r"held-out accuracy: (\S+)%", straight.stdout)[1]) >= 95

    assert launch(2, *options, tmp_path / "killed", "--kill-at", "320").returncode != 0
    resumed = launch(2, *options, tmp_path / "killed")
    assert resumed.stderr.startswith(f"Resuming after iteration {9 * 34}, from ")
    assert outcome(tmp_path / "killed") == outcome(tmp_path / "straight")
