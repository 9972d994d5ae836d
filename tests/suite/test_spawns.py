"""Forks in the place of a loader's spawned workers save their imports, and hide no bug."""

import sys
from collections import Counter
from pathlib import Path

import pytest

from verdicts import judge_all

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="only Linux has them")]


@pytest.fixture(autouse=True)
def log(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    monkeypatch.setenv("WORKER_LOG", str(tmp_path / "log"))
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    return tmp_path / "log"


def test_resumed_loaders_get_forks_and_uninterrupted_ones_new_processes(log):
    (result,) = judge_all("spawning:Correct", "resume.stream-twice")
    assert (result.outcome, result.notes) == ("pass", ["second resumes tried: 10"]), result.output
    assert Counter(log.read_text().splitlines()) == {"new": 8, "fork": 32}


@pytest.mark.parametrize("name", ["ShufflesByAHash", "ShufflesUnseeded"])
def test_an_order_that_only_one_process_knows_is_still_found(name, log):
    (result,) = judge_all(f"spawning:{name}", "resume.shuffled-stream")
    assert result.outcome == "violation", result.message
    assert "2 workers" in result.scenario and "lost" in result.actual
    assert "fork" in log.read_text()


def test_a_loader_state_is_restored_in_forks_and_compared_with_new_processes(log):
    (result,) = judge_all("spawning:Correct", "resume.loader-state")
    assert result.outcome == "pass", result.output
    kinds = log.read_text().splitlines()
    assert kinds[:4] == ["new"] * 4 and set(kinds[4:]) == {"fork"}


@pytest.mark.parametrize("clause", ["loader.worker-error", "loader.no-short-epoch", "loader.kept-batches"])
def test_forks_pass_on_errors_and_batches(clause, log):
    (result,) = judge_all("spawning:Correct", clause)
    assert result.outcome == "pass", result.message
    assert set(log.read_text().splitlines()) == {"fork"}
