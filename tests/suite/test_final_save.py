from pathlib import Path

import pytest

from verdicts import judge_all, needs_strace


@pytest.mark.slow
def test_the_lack_of_a_final_save_leaves_a_restart_to_compare(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    (result,) = judge_all("no_final_save:Backend", "snapshot.async-isolated")
    assert result.outcome == "pass", result.message


@needs_strace
def test_the_lack_of_a_final_save_changes_no_crash_verdict(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    names = ("never-zero-snapshots", "synced-before-delete", "write-error-keeps-previous")
    results = judge_all("no_final_save:Backend", *(f"crash.{name}" for name in names))
    assert [(result.outcome, result.message) for result in results] == [("pass", "")] * 3
