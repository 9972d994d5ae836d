import shlex

import pytest

from auditing import audited, job, only
from verdicts import needs_strace

pytestmark = [pytest.mark.slow, needs_strace]

# The job's words, the grace period, the outcome, and words of the result.
VERDICTS = [
    ("no-handler slow-steps", 30, "pass", "lost work: all since the last save"),
    ("in-place", 30, "pass", "the command saves before it ends"),
    ("no-last-save slow-steps", 30, "pass", "lost work: all since the last save"),
    ("exits-in-handler", 30, "pass", "the longest delay"),
    ("evaluates deaf", 30, "pass", "the longest delay"),
    ("evaluates", 1, "pass", "the longest delay"),
    ("inexact", 30, "not-run", "see audit.exact-resume"),
    ("no-handler in-place", 30, "violation", "with no SIGTERM handler: killed in save"),
    ("exits-in-handler in-place inexact", 30, "violation", "ends the command in the middle of the save"),
    ("ignores", 30, "violation", "it trained on, and made 3 more saves"),
    ("never-checks inexact", 30, "violation", "it trained on"),
    ("evaluates deaf", 1, "violation", "it only begins to save"),
    ("evaluates deaf chatty", 1, "violation", "it only begins to save"),
    ("saves-in-handler slow-steps", 30, "violation", "which the command wrote after the signal"),
    ("saves-in-handler installs-first", 30, "violation", "before it has loaded the checkpoint"),
    ("saves-less", 30, "violation", "which the command wrote after the signal"),
    ("hangs", 0.5, "violation", "but does not exit"),
]


def explanation(result):
    return "\n".join([result["scenario"], result["message"], result["cause"], *result["notes"]])


@pytest.mark.parametrize(("habits", "grace", "outcome", "words"), VERDICTS)
def test_the_verdict(tmp_path, habits, grace, outcome, words):
    result = audited(tmp_path, job("preempted", *habits.split()), "--grace", grace, *only("sigterm"))[
        "sigterm"
    ]
    assert result["outcome"] == outcome
    assert words in explanation(result)
    assert (f"--grace {grace}" in result["rerun"]) == (grace != 30)


def test_a_job_behind_a_shell_gets_the_signal_and_its_time(tmp_path):
    python, script, _ = map(str, job("preempted"))
    command = ["sh", "-c", f'{shlex.join([python, script])} "$0" in-place; exit $?', "{out}"]
    result = audited(tmp_path, command, *only("sigterm"))["sigterm"]
    assert result["outcome"] == "pass"
    assert "the command saves before it ends" in explanation(result)


def test_a_launchers_handler_does_not_make_an_unsafe_save_safe(tmp_path):
    python, script, _ = map(str, job("preempted"))
    launch = f'trap : TERM; {shlex.join([python, script])} "$0" no-handler "$1"; exit $?'
    for habit, outcome in [("in-place", "violation"), ("renames", "pass")]:
        result = audited(tmp_path, ["sh", "-c", launch, "{out}", habit], *only("sigterm"))["sigterm"]
        assert result["outcome"] == outcome
        assert "the longest delay was" in explanation(result)  # one signal is enough
