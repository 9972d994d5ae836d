"""Ways to save on which a verdict could go wrong, in either direction."""

import json
import os
import shutil
import tempfile

import pytest

from auditing import NO_LOG, audited, job, only
from verdicts import needs_strace, other_than

pytestmark = [pytest.mark.slow, needs_strace]

# The habit, the clause, its outcome, and words of the result.
VERDICTS = [
    (
        "keeps-its-file-open",
        "kill-during-save",
        "violation",
        "`write out/checkpoint` overwrites the file in place",
    ),
    ("keeps-its-file-open", "synced", "violation", "was not complete yet"),
    ("keeps-its-map", "kill-during-save", "violation", "inside `write out/checkpoint`"),
    ("two-slots", "kill-during-save", "pass", "kill points"),
    ("commits-by-its-header", "kill-during-save", "not-run", "only if the bytes are stored in one order"),
    ("two-slots", "synced", "pass", "a restart resumes from the synced files alone"),
    ("sqlite", "synced", "pass", "a restart resumes from the synced files alone"),
    ("sqlite", "write-error", "pass", ""),
    ("links-to-each", "synced", "pass", ""),
    ("keeps-its-file-open", "write-error", "violation", "the disk is full at byte"),
    ("sqlite", "kill-during-save", "pass", "kill points"),
    ("writes-unseen", "kill-during-save", "not-run", "no system call that shows it, through io_uring"),
    ("writes-unseen", "synced", "not-run", "not every write can be seen"),
    ("replaces-from-temporary", "kill-during-save", "pass", "kill points"),
    ("many-files", "kill-during-save", "violation", "after `create out/step-09/progress.json`"),
    ("trusts-any-bytes", "kill-during-save", "violation", "inside `write out/step-09/progress.json`"),
    ("marks-too-early", "kill-during-save", "violation", "after `create out/step-09/done`"),
    ("appends-to-an-index", "kill-during-save", "pass", "kill points"),
    ("keeps-its-index-open", "kill-during-save", "pass", "kill points"),
    ("trusts-its-index", "kill-during-save", "violation", "inside `write out/checkpoint`"),
    ("checks-its-last-file", "kill-during-save", "pass", "kill points"),
    (
        "swallows-a-rename",
        "write-error",
        "violation",
        "`rename out/draft to out/checkpoint` fails with EACCES",
    ),
    ("swallows-a-full-disk", "write-error", "violation", "`write out/draft` fails with ENOSPC"),
    ("swallows-and-prints-random-names", "write-error", "violation", "logged nothing"),
    ("warns-and-goes-on", "damaged-newest", "violation", "it continued with the corrupted values"),
    ("stops-later", "resumes", "pass", ""),
    ("stops-later", "exact-resume", "violation", "out/final"),
    ("links-to-the-best", "resumes", "violation", "recreated 3 times after save 1, with no new checkpoint"),
    ("links-to-a-later-best", "resumes", "violation", "recreated once after save 1"),
    ("links-to-each", "resumes", "pass", "marks the end of the run"),
    ("reports-only-the-time", "repeatable", "not-run", "no value to compare"),
    ("reports-only-the-time", "exact-resume", "not-run", "no value left to compare"),
    ("reports-its-restarts", "exact-resume", "violation", "config.is_resumed: True, not False"),
]


@pytest.mark.parametrize(("habit", "clause", "outcome", "words"), VERDICTS)
def test_the_verdict(tmp_path, habit, clause, outcome, words):
    result = audited(tmp_path, job("habits", habit), *only(clause))[clause]
    assert result["outcome"] == outcome
    assert words in json.dumps(result)


def test_a_value_can_be_ignored_by_its_key_and_is_listed(tmp_path):
    options = ["--ignore", "config.is_resumed", *only("exact-resume")]
    result = audited(tmp_path, job("habits", "reports-its-restarts"), *options)["exact-resume"]
    assert result["outcome"] == "pass"
    assert result["notes"][0].startswith("ignored: out/final, config.is_resumed")
    assert "--ignore=config.is_resumed" in result["rerun"]


def test_a_draft_in_the_systems_temporary_folder_is_copied(tmp_path):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        results = audited(
            tmp_path, job("habits", "moves-from-a-fixed-folder", folder), *only("kill-during-save")
        )
    assert "moved in from another filesystem" in results["kill-during-save"]["cause"]


def test_a_pass_on_part_of_the_points_says_so_and_one_on_all_does_not(tmp_path):
    command, clause = job("habits", "sound"), only("kill-during-save")
    assert " of 24 kill points" in audited(tmp_path, command, *clause)["kill-during-save"]["partial"]
    assert audited(tmp_path, command, "--thorough", *clause)["kill-during-save"]["partial"] == ""


def test_an_strace_from_before_the_seccomp_filter_will_do(tmp_path):
    refusal = 'case "$*" in *--seccomp-bpf*) echo "strace: invalid option" >&2; exit 1;; esac'
    (tmp_path / "strace").write_text(f'#!/bin/sh\n{refusal}\nexec {shutil.which("strace")} "$@"\n')
    (tmp_path / "strace").chmod(0o755)
    results = audited(tmp_path, job("habits", "sound"), path=f"{tmp_path}:{os.environ['PATH']}")
    assert other_than("pass", results) == NO_LOG
    assert not any(result["incomplete"] for result in results.values())
