"""Where the audit cannot see which save a run has made, it gives no verdict that rests on a guess."""

import pytest

from auditing import audited, job, only
from verdicts import needs_strace

pytestmark = [pytest.mark.slow, needs_strace]
CUT = ("--saves", "3")


def resumes(tmp_path, words, *options):
    command = job("encrypted", *words.split())
    return audited(tmp_path, command, *options, *only("resumes"), result=None)["resumes"]


@pytest.mark.parametrize("words", ["", "forgets-step", "ignores-it"])
def test_a_restart_that_is_cut_short_and_shows_no_step_is_no_pass(tmp_path, words):
    result = resumes(tmp_path, words, *CUT)
    assert result["outcome"] == "not-run"
    assert "without --saves" in result["message"]


@pytest.mark.parametrize(("fault", "outcome"), [("", "pass"), ("forgets-step", "violation")])
@pytest.mark.parametrize(("words", "options"), [("", ()), ("step-file", CUT), ("header", CUT)])
def test_a_count_of_saves_or_a_step_gives_a_verdict(tmp_path, words, options, fault, outcome):
    assert resumes(tmp_path, f"{words} {fault}", *options)["outcome"] == outcome


@pytest.mark.parametrize("slow_runs", ["1", "2"], ids=["seen-in-the-first-runs", "seen-in-the-restart"])
@pytest.mark.parametrize(("words", "outcome"), [("ignores-it", "not-run"), ("plain", "pass")])
def test_saves_on_a_timer_need_a_step(tmp_path, tmp_path_factory, monkeypatch, slow_runs, words, outcome):
    monkeypatch.setenv("TALLY", str(tmp_path_factory.mktemp("tally") / "runs"))
    monkeypatch.setenv("SLOW_RUNS", slow_runs)
    assert resumes(tmp_path, words, "-n", "1")["outcome"] == outcome


@pytest.mark.parametrize(
    ("words", "outcome"),
    [
        ("skips", "not-run"),
        ("retries", "not-run"),
        ("skips step-file", "not-run"),
        ("skips header", "pass"),
        ("retries header", "pass"),
        ("swallows header", "violation"),
    ],
)
def test_a_retry_is_not_guessed(tmp_path, words, outcome):
    command = job("encrypted", "exports", *words.split())
    results = audited(tmp_path, command, *CUT, *only("write-error"), result="export")
    assert results["write-error"]["outcome"] == outcome
