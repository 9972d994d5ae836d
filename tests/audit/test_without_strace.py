import json

import pytest

from auditing import audited, job, only
from verdicts import other_than

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("style", "file_format"), [("one-file", "npz"), ("folders", "safetensors")])
def test_a_sound_job_passes_and_the_report_says_what_was_not_reached(tmp_path, style, file_format):
    results = audited(tmp_path, job("numpy", "--style", style, "--format", file_format), path=tmp_path)
    assert other_than("pass", results) == {"synced": "not-run"}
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


def test_of_another_language_only_the_result_is_judged(tmp_path):
    results = audited(tmp_path, ["/bin/sh", "-c", "echo 1 >$0/final", "{out}"], path=tmp_path)
    assert other_than("not-run", results) == {"repeatable": "pass"}
