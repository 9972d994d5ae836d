"""Whole audits that name lost state. test_lost_state.py has the many kinds of it."""

import re

import pytest

from auditing import audited, job, only
from verdicts import needs_strace

pytestmark = [pytest.mark.slow, needs_strace]


def exact_resume(tmp_path, command, *options):
    return audited(tmp_path, command, *only("exact-resume"), *options)["exact-resume"]


def subjects(result):
    return [re.search(r", (`\w+`|\w+'s global generator)", line)[1] for line in result["cause"].splitlines()]


@pytest.mark.parametrize("flags", [[], ["--static"], ["--static-step"]])
def test_one_audit_names_all_that_a_trainref_job_loses(tmp_path, flags):
    result = exact_resume(tmp_path, job("trainref_loop", "optimizer", "average", "random", *flags))
    assert set(subjects(result)) == {"`optimizer`", "`schedule`", "`average`", "trainref's global generator"}
    assert "`schedule` (StepDecay, made at trainref_loop_job.py:16) has last_lr 0.01" in result["cause"]
    assert "optimizer: it is not in the checkpoint: save optimizer.state_dict()" in result["fix"]


def test_a_lost_trainref_scaler_is_named(tmp_path):
    result = exact_resume(tmp_path, job("trainref_loop", "scaler", "--scaled"))
    assert subjects(result) == ["`scaler`"]
    assert "has scale 65536 and incr_count 0; the uninterrupted run had 131072 and 1" in result["cause"]


def test_state_that_reaches_no_result_is_a_violation_unless_it_is_ignored(tmp_path):
    command = job("trainref_loop", "average")
    result = exact_resume(tmp_path, command)
    assert (result["outcome"], result["subject"]) == ("violation", "the training state")
    assert subjects(result) == ["`average`"]
    results = audited(tmp_path, command, *only("repeatable", "exact-resume"), "--ignore", "average")
    assert results["exact-resume"]["outcome"] == "pass"
    assert any(each.endswith("--ignore average") for each in results["exact-resume"]["notes"])


def test_a_sound_job_passes_and_its_lost_work_is_given_in_steps(tmp_path):
    results = audited(tmp_path, job("trainref_loop"), *only("resumes", "exact-resume"))
    assert (results["exact-resume"]["outcome"], results["exact-resume"]["notes"]) == ("pass", [])
    assert results["resumes"]["notes"] == [
        "killed after step 3, it resumed from step 3; the longest gap between saves is 3 steps"
    ]


def test_a_job_whose_steps_are_not_seen_gets_no_cause(tmp_path):
    result = exact_resume(tmp_path, job("numpy", "--fault", "forgets-rng"))
    assert (result["outcome"], result["cause"]) == ("violation", "")


@pytest.mark.torch
def test_the_rank_that_lost_its_generator_is_named(tmp_path):
    result = exact_resume(tmp_path, job("ddp", "--one-state"))
    assert subjects(result) == ["PyTorch's global generator"]
    assert result["cause"].startswith("after the restart at step 3 on rank 1, ")
    assert result["fix"].startswith("it is not in the checkpoint")


@pytest.mark.torch
def test_two_sound_ranks(tmp_path):
    result = exact_resume(tmp_path, job("ddp"))
    assert (result["outcome"], result["notes"]) == ("pass", [])
