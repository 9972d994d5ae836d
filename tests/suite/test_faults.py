import subprocess

import pytest

from trainconform.faults import strace
from verdicts import ON_SYNCS, judge_all, other_than, run_report


@pytest.mark.slow
def test_without_strace_the_sweep_says_that_it_is_partial(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    done, results = run_report("reference", tmp_path, "--select", "crash.*")
    assert other_than("pass", results) == dict.fromkeys(ON_SYNCS, "not-run"), done.stdout
    assert all("strace is not installed" in results[clause]["message"] for clause in ON_SYNCS)
    for clause in (
        "kill-during-save",
        "kill-during-background-save",
        "never-zero-snapshots",
        "write-error-reported",
        "write-error-keeps-previous",
    ):
        result = results[f"crash.{clause}"]
        assert "native code" in result["partial"]
        assert "apt install strace" in result["incomplete"][0]
        assert int(result["notes"][-1].rpartition("tried: ")[2]) > 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "clause"),
    [
        ("TakesAnyBytesForAFile", "crash.kill-during-save"),
        ("WritesInPlaceInNativeCode", "crash.kill-during-save"),
        ("RotatesAsItHandsOver", "crash.kill-during-background-save"),
        ("DeletesBeforeWriting", "crash.never-zero-snapshots"),
        ("SwallowsARefusal", "crash.write-error-reported"),
        ("RewritesItsIndex", "crash.write-error-keeps-previous"),
        ("NamesDraftsAtRandom", "crash.no-litter"),
    ],
)
def test_the_partial_sweep_still_finds_these(backend, clause, monkeypatch):
    monkeypatch.setattr(strace, "why_unavailable", lambda: "strace is not installed")
    (result,) = judge_all(f"faulty:{backend}", clause)
    assert result.outcome == "violation", result.message


def test_an_strace_that_may_not_trace_counts_as_absent(monkeypatch):
    refusal = subprocess.CompletedProcess(
        [], 1, "", "strace: ptrace(PTRACE_TRACEME, ...): Operation not permitted"
    )
    monkeypatch.setattr(strace.shutil, "which", lambda name: name)
    monkeypatch.setattr(strace.subprocess, "run", lambda *_, **__: refusal)
    assert "Operation not permitted" in strace.why_unavailable.__wrapped__()
