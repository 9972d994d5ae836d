"""What the audit prints while it runs, when it is interrupted, and at its end."""

import json
import signal
import subprocess

import pytest

from auditing import job
from trainconform.audit import progress
from trainconform.audit.conclusion import conclusion
from trainconform.audit.judge import AUDIT_CLAUSES
from trainconform.harness.loading import Graded
from trainconform.result import Outcome, Report, Result
from verdicts import COMMAND, needs_strace


@pytest.mark.slow
@needs_strace
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_each_run_is_shown_and_ctrl_c_keeps_the_verdicts_so_far(tmp_path, how):
    command = [
        *COMMAND,
        "audit",
        "--thorough",
        "--json",
        "report.json",
        "--",
        *job("numpy", "--fault", "forgets-rng"),
    ]
    options = {
        "stdout": subprocess.PIPE,
        "text": True,
        "preexec_fn": lambda: signal.signal(how, signal.SIG_DFL),
    }
    with subprocess.Popen(command, cwd=tmp_path, **options) as audit:
        before = ""
        while "violation   audit.exact-resume" not in before and audit.poll() is None:
            before += audit.stdout.readline()
        audit.send_signal(how)
        after = audit.stdout.read()
    assert audit.returncode == 130
    assert "  run 1: uninterrupted run" in before
    assert " s left: a restart after save" in before
    assert "Not safe to launch" in after
    results = {each["clause"]: each for each in json.loads((tmp_path / "report.json").read_text())["results"]}
    assert results.keys() == AUDIT_CLAUSES.keys()
    assert (results["audit.resumes"]["outcome"], results["audit.exact-resume"]["outcome"]) == (
        "pass",
        "violation",
    )
    assert results["audit.damaged-newest"]["outcome"] == "not-run"
    assert "interrupted" in results["audit.damaged-newest"]["message"]


def test_the_estimate_follows_the_pace_and_a_long_run_is_not_silent(monkeypatch):
    clock, lines = [0.0], []
    monkeypatch.setattr(progress.time, "monotonic", lambda: clock[0])
    shown = progress.Progress(lines.append, has_limit=False)
    shown.starting(["first"])
    for clock[0] in range(1, 31):
        shown.waiting()
    assert len(lines) == 4
    assert "--saves 4" in lines[-1]
    shown.expect(["audit.kill-during-save"], 1.0, 0)
    shown.starting(["quick"])
    clock[0] += 41
    shown.starting(["slow"])
    assert lines[-2:] == ["run 2 of about 11, 10 s left: quick", "run 3 of about 11, 99 s left: slow"]


def concluded(**outcomes):
    results = [
        Result(
            each.id,
            each.level,
            Outcome(outcomes.get(each.id[6:].replace("-", "_"), "pass")),
            fix=f"fix {each.id}",
        )
        for each in AUDIT_CLAUSES.values()
    ]
    return "\n".join(conclusion(Report(Graded("job", "", ""), results)))


@pytest.mark.parametrize(
    ("outcomes", "start", "words"),
    [
        ({}, "Safe to launch", ""),
        ({"keeps_history": "unsupported"}, "Safe to launch", ""),
        ({"exact_resume": "not-run"}, "Not shown to be safe", "audit.exact-resume"),
        ({"synced": "error"}, "Not shown to be safe", "audit.synced"),
        ({"synced": "violation"}, "Not yet safe to launch: it survives a kill", "fix audit.synced"),
        ({"synced": "violation", "resumes": "not-run"}, "Not yet safe to launch: no core", "audit.resumes"),
        (
            {"exact_resume": "violation", "kill_during_save": "violation"},
            "Not safe to launch",
            "  fix audit.kill-during-save\nThen: audit.exact-resume.",
        ),
    ],
)
def test_the_last_lines(outcomes, start, words):
    assert concluded(**outcomes).startswith(start)
    assert words in concluded(**outcomes)
