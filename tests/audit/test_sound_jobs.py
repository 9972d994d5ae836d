import json
import shlex

import pytest

from auditing import audited, job, only
from verdicts import REQUIRE_ALL, needs_strace, other_than

pytestmark = [pytest.mark.slow, needs_strace]


@pytest.mark.parametrize(
    ("style", "file_format"),
    [
        ("one-file", "npz"),
        ("rotating", "json"),
        ("folders", "safetensors"),
        ("random-names", "pickle"),
        ("backup", "npz"),
        ("thread", "npz"),
        ("process", "pickle"),
        ("logs-errors", "npz"),
        ("retries", "npz"),
        ("one-file", "h5"),
        ("rotating", "zarr"),
    ],
)
def test_a_sound_job_passes_within_the_budget(tmp_path, style, file_format):
    results = audited(tmp_path, job("numpy", "--style", style, "--format", file_format), *REQUIRE_ALL)
    assert other_than("pass", results) == {}
    runs = json.loads((tmp_path / "report.json").read_text())["backend"]["options"][-1]
    assert int(runs.split()[0]) <= (90 if file_format == "zarr" else 65)  # each further file costs some


def test_a_job_that_needs_a_flag_is_told_so_and_passes_with_it(tmp_path):
    command = job("numpy", "--style", "needs-flag")
    assert "--resume-args" in audited(tmp_path, command, *only("resumes"))["resumes"]["cause"]
    assert other_than("pass", audited(tmp_path, command, "--resume-args", "--resume")) == {}


def test_a_shell_script_that_changes_folder(tmp_path):
    python, script, _ = map(str, job("numpy"))
    (tmp_path / "run.sh").write_text(f'#!/bin/sh\ncd "$1" && {shlex.join([python, script])} . | cat\n')
    (tmp_path / "run.sh").chmod(0o755)
    assert other_than("pass", audited(tmp_path, ["./run.sh", "{out}"])) == {}


def test_thorough_tries_every_point_on_several_workers(tmp_path):
    command = job("numpy", "--style", "rotating", "--format", "pickle")
    results = audited(tmp_path, command, "--thorough", "-n", "2", *only("kill-during-save"))
    assert other_than("pass", results) == {}
    assert "at a time" not in (tmp_path / "report.json").read_text()
    note = results["kill-during-save"]["notes"][0]
    tried, every = note.removeprefix("kill points tried: ").split(" of ")
    assert int(tried) == int(every) > 20


def test_rounding_is_named_and_allowed_by_rtol(tmp_path):
    command, clauses = job("numpy", "--fault", "rounding"), only("repeatable", "exact-resume")
    assert "--rtol" in audited(tmp_path, command, *clauses)["repeatable"]["cause"]
    assert other_than("pass", audited(tmp_path, command, *clauses, "--rtol", "1e-8")) == {}


@pytest.mark.parametrize("flags", [[], ["--background"]])
def test_the_reference_passes(tmp_path, flags):
    assert other_than("pass", audited(tmp_path, job("trainref", *flags))) == {}


def test_a_read_only_folder_waits_for_the_previous_background_save(tmp_path):
    assert other_than("pass", audited(tmp_path, job("late_saver"), *only("write-error"))) == {}
