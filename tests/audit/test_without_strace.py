import json

import pytest

from auditing import audited, job, only, run_audit
from verdicts import other_than

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("style", "file_format"), [("one-file", "npz"), ("folders", "safetensors")])
def test_a_sound_job_passes_and_the_report_says_what_was_not_reached(tmp_path, style, file_format):
    results = audited(tmp_path, job("numpy", "--style", style, "--format", file_format), path=tmp_path)
    assert other_than("pass", results) == dict.fromkeys(["synced", "power-cut", "sync-error"], "not-run")
    options = json.loads((tmp_path / "report.json").read_text())["backend"]["options"]
    assert any(each.startswith("partial coverage: strace is not installed") for each in options)


@pytest.mark.parametrize(
    ("fault", "file_format", "clause"),
    [
        ("never-resumes", "npz", "resumes"),
        ("in-place", "npz", "kill-during-save"),
        ("in-place", "h5", "kill-during-save"),
        ("deletes-first", "safetensors", "kill-during-save"),
        ("swallows", "npz", "write-error"),
    ],
)
def test_a_fault_is_caught(tmp_path, fault, file_format, clause):
    command = job("numpy", "--fault", fault, "--format", file_format)
    assert audited(tmp_path, command, *only(clause), path=tmp_path)[clause]["outcome"] == "violation"


@pytest.mark.parametrize("habit", ["keeps-its-file-open", "keeps-its-map", "overwrites", "many-files"])
def test_an_unsafe_save_never_passes(tmp_path, habit):
    done = run_audit(tmp_path, job("habits", habit), *only("kill-during-save"), path=tmp_path)
    assert done.returncode, done.stdout


def test_of_another_language_only_the_result_is_judged(tmp_path):
    results = audited(tmp_path, ["/bin/sh", "-c", "echo 1 >$0/final", "{out}"], path=tmp_path)
    assert other_than("not-run", results) == {"repeatable": "pass"}


def test_the_last_line_says_what_to_install_and_require_all_fails(tmp_path):
    options = ["--require-all", *only("resumes", "synced")]
    done = run_audit(tmp_path, job("habits", "sound"), *options, path=tmp_path)
    assert done.returncode == 1
    assert "incomplete" in done.stdout.splitlines()[-1]
    assert "apt install strace" in done.stdout.splitlines()[-1]
