"""`audit --store`: scripts that save to an s3:// URL."""

import json
import os
import shutil
import sys
import uuid
from pathlib import Path

import pytest

from auditing import JOBS, audited, job, only, run_audit, set_up
from verdicts import needs_strace, other_than

pytestmark = [pytest.mark.slow, pytest.mark.s3, needs_strace]
STORE = ("--store", os.environ.get("STORE", "s3"))
KILL, RESUMES, ERROR = "kill-during-save", "resumes", "write-error"

# The job's arguments, the clause that it violates, and words of the finding, of the cause and of the fix.
FAULTS = [
    ("two-objects", KILL, "after `PUT out/weights.npz`", "before out/momentum.npz is complete", "manifest"),
    ("pointer-first --style pointer", KILL, "exited with status 1", "does not exist yet", "PUT the pointer"),
    ("swallows", ERROR, "fails with 403 AccessDenied", "the error is caught and ignored", "end the job"),
    ("any-error", RESUMES, "`LIST out/` fails with 403", "there is no checkpoint", "only after a 404"),
    ("unreachable", RESUMES, "it read no checkpoint", "there is no checkpoint", "only after a 404"),
    ("one-page --boto3", RESUMES, "actual: from save 2", "`LIST out/` has more pages", "IsTruncated"),
]


@pytest.mark.parametrize(("arguments", "clause", "finding", "cause", "fix"), FAULTS)
def test_the_fault_is_caught_and_explained(tmp_path, arguments, clause, finding, cause, fix):
    result = audited(tmp_path, job("s3", "--fault", *arguments.split()), *STORE, *only(clause))[clause]
    assert result["outcome"] == "violation"
    assert finding in f"{result['scenario']} {result['message']}"
    assert cause in result["cause"]
    assert fix in result["fix"]
    assert not {"rename", "fsync"} & set(result["fix"].split())
    assert " ".join(STORE) in result["rerun"]


def test_a_kill_in_an_upload_is_traced_to_its_request_and_line(tmp_path):
    command = job("s3", "--boto3", "--fault", "deletes-first")
    result = audited(tmp_path, command, *STORE, *only(KILL))[KILL]
    lines = (JOBS / "s3_job.py").read_text().splitlines()
    line = next(number for number, text in enumerate(lines, 1) if text.endswith("# the DELETE"))
    assert "removes the old checkpoint before the new one is complete" in result["cause"]
    assert f"s3_job.py:{line}" in result["cause"]
    assert "UNSAFE part 1 of out/epoch-3.npz" in result["timeline"]
    assert "safe   CompleteMultipartUpload out/epoch-3.npz" in result["timeline"]


def test_a_sound_job_passes_and_the_report_names_the_store(tmp_path):
    results = audited(tmp_path, job("s3", "--style", "manifest"), *STORE, result=None)
    on_a_disk = ["synced", "power-cut", "sync-error"]
    assert other_than("pass", results) == dict.fromkeys([*on_a_disk, "keeps-history"], "unsupported")
    assert all("a store has no fsync" in results[each]["message"] for each in on_a_disk)
    report = (tmp_path / "report.json").read_text()
    assert json.loads(report)["backend"]["store"] == STORE[1]
    assert "{out} was in a bucket on " in set_up(tmp_path)
    assert "dummy" not in report


def test_a_pointer_passes(tmp_path):
    results = audited(tmp_path, job("s3", "--style", "pointer"), *STORE, *only(KILL, RESUMES))
    assert other_than("pass", results) == {}


def test_latest_is_a_url(tmp_path):
    options = ("--resume-args", "--resume {latest}", *only("exact-resume"))
    assert other_than("pass", audited(tmp_path, job("s3", "--fault", "needs-a-flag"), *STORE, *options)) == {}


def test_a_restart_has_lost_its_disk(tmp_path):
    """The job keeps its momentum in the current folder, in TMPDIR and under a fixed name in /tmp."""
    staged = Path("/tmp", f"trainconform-test-{uuid.uuid4().hex}")
    command, clause = job("s3", "--fault", "local-state"), "exact-resume"
    result = audited(tmp_path, command, *STORE, *only(clause), env={"STAGE": str(staged)})[clause]
    assert result["outcome"] == "violation"
    assert "out/final.npz, weights" in result["message"]
    assert not staged.exists()
    assert not (tmp_path / "cache.npz").exists()


@pytest.mark.mpi
@pytest.mark.parametrize("arguments", [[], ["--no-barrier"]])
def test_a_rank_is_held_back_at_its_request(tmp_path, arguments):
    mpiexec = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    command = [mpiexec, "-n", "2", sys.executable, "-m", "mpi4py", *job("s3_ranks", *arguments)[1:]]
    result = audited(tmp_path, command, *STORE, *only(KILL))[KILL]
    if arguments:
        assert "without waiting for rank 0" in result["cause"]
        assert "PUT a manifest" in result["fix"]
    else:
        assert result["outcome"] == "pass"
        assert "rank 0 held back, rank 1 held back, rank 0 killed alone" in " ".join(result["notes"])


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["pass"], "--store needs {out} in the command"),
        (
            ["import sys, os; os.makedirs(sys.argv[1]); open(sys.argv[1] + '/last', 'w')", "{out}"],
            "Outside it, the command wrote s3:/trainconform/out/last",
        ),
    ],
)
def test_a_command_that_does_not_use_the_store_is_refused(tmp_path, command, message):
    done = run_audit(tmp_path, [sys.executable, "-c", *command], *STORE, result=None)
    assert done.returncode == 2
    assert message in done.stderr
    assert not (tmp_path / "s3:").exists()
