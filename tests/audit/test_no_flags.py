"""What the audit works out for itself: the result, the newest checkpoint, and where a long job may end."""

import shlex
import shutil
import sys

import pytest

from auditing import JOBS, audited, job, only, set_up
from verdicts import needs_strace, other_than

pytestmark = [pytest.mark.slow, needs_strace]
RESUME = ["--resume-args", "--resume {latest}"]
CLAUSES = only("repeatable", "resumes", "exact-resume", "kill-during-save", "write-error")


def plain(*arguments):
    return [sys.executable, JOBS / "plain_job.py", *arguments]


@pytest.mark.parametrize(
    ("style", "latest"),
    [
        ("one-file", "last.npz"),
        ("numbered", "epoch-*.npz"),
        ("folders", "checkpoint-*"),
        ("new-run", "runs/version_*/epoch-*.npz"),
    ],
)
def test_a_sound_script_passes_with_its_newest_checkpoint(tmp_path, style, latest):
    assert (
        other_than("pass", audited(tmp_path, plain("--style", style), *RESUME, *CLAUSES, result=None)) == {}
    )
    assert f"{{latest}} is the newest of {latest}\n" in set_up(tmp_path)
    assert "chosen by the audit: the tensors in the last checkpoint" in set_up(tmp_path)


def test_final_weights_are_the_result_and_a_summary_is_not(tmp_path):
    results = audited(tmp_path, plain("--final"), *RESUME, *only("exact-resume"), result=None)
    assert other_than("pass", results) == {}
    assert "result: model.npz (chosen" in set_up(tmp_path)


@pytest.mark.parametrize("file_format", ["json", "safetensors", "pickle", "h5"])
@pytest.mark.parametrize(("fault", "outcome"), [([], "pass"), (["--fault", "forgets-rng"], "violation")])
def test_a_result_is_found_in_any_format(tmp_path, file_format, fault, outcome):
    results = audited(
        tmp_path, job("numpy", "--format", file_format, *fault), *only("exact-resume"), result=None
    )
    assert results["exact-resume"]["outcome"] == outcome


@pytest.mark.parametrize("limit", [[], ["--saves", "4"]])
@pytest.mark.parametrize(
    ("fault", "violated"),
    [
        ("forgets-momentum", {"exact-resume"}),
        ("in-place", {"kill-during-save", "write-error"}),
        ("swallows", {"write-error"}),
    ],
)
def test_a_fault_is_caught_in_a_short_job_and_in_an_endless_one(tmp_path, limit, fault, violated):
    command = plain("--fault", fault, "--epochs", "0" if limit else "4")
    results = audited(tmp_path, command, *RESUME, *limit, *CLAUSES, result=None)
    assert other_than("pass", results) == dict.fromkeys(violated, "violation")


@pytest.mark.parametrize(
    "arguments", ["--status", "--style numbered", "--style folders", "--epochs 40", "--saves-at-startup"]
)
def test_a_sound_job_passes_when_it_is_ended_early(tmp_path, arguments):
    command = plain("--epochs", "0", *arguments.split())
    assert (
        other_than("pass", audited(tmp_path, command, *RESUME, "--saves", "3", *CLAUSES, result=None)) == {}
    )
    assert "each run was ended after save 3" in set_up(tmp_path)


def test_a_backup_is_not_taken_for_the_checkpoint_of_an_endless_job(tmp_path):
    command, clauses = plain("--epochs", "0", "--style", "backup"), only("resumes", "exact-resume")
    assert (
        other_than("pass", audited(tmp_path, command, *RESUME, "--saves", "4", *clauses, result=None)) == {}
    )
    assert "checkpoint: last.npz, the last of 4 saves" in set_up(tmp_path)


def test_an_endless_job_that_starts_over_fails(tmp_path):
    results = audited(tmp_path, plain("--epochs", "0"), "--saves", "3", *only("resumes"), result=None)
    assert results["resumes"]["outcome"] == "violation"
    assert "may need a flag" in results["resumes"]["cause"]


def test_a_report_has_the_users_paths_and_not_the_copys(tmp_path):
    shutil.copy(JOBS / "plain_job.py", tmp_path / "train.py")
    command, clause = [sys.executable, "train.py", "--fault", "in-place"], only("kill-during-save")
    result = audited(tmp_path, command, *RESUME, *clause, result=None)["kill-during-save"]
    assert " train.py:" in result["cause"]
    assert 'File "train.py"' in result["output"]


def test_a_restart_that_crashes_is_told_its_error(tmp_path):
    command = plain("--style", "folders")
    result = audited(
        tmp_path,
        command,
        "--resume-args",
        "--resume checkpoint-10 --read best.npz --read gone",
        *only("resumes"),
        result=None,
    )["resumes"]
    assert result["cause"].startswith("the restart raises FileNotFoundError")
    assert "\nat " in result["cause"]
    assert "plain_job.py:" in result["cause"]


def test_a_last_checkpoint_that_a_timer_decides_is_no_result(tmp_path):
    script = (
        "import os, pickle\n"
        "for step in range(1, 4000):\n"
        "    if step % 1000 == os.getpid() % 997: pickle.dump((step, [step / 3] * 9), open('last', 'wb'))"
    )
    result = audited(tmp_path, [sys.executable, "-c", script], *only("repeatable"), result=None)["repeatable"]
    assert result["outcome"] == "not-run"
    assert "on a timer" in result["message"]


@pytest.mark.parametrize("limit", [[], ["--saves", "3"]])
def test_saving_a_damaged_checkpoint_again_is_no_fallback(tmp_path, limit):
    # Like torch.load, it does not verify the archive's checksums.
    unverified = "import zipfile; zipfile.ZipExtFile._update_crc = lambda *_: None\n"
    (tmp_path / "train.py").write_text(unverified + (JOBS / "plain_job.py").read_text())
    command, clause = [sys.executable, "train.py", "--saves-at-startup"], only("damaged-newest")
    assert (
        audited(tmp_path, command, *RESUME, *limit, *clause, result=None)["damaged-newest"]["outcome"]
        == "violation"
    )


def test_a_save_on_sigterm_that_shifts_the_later_ones_is_no_violation(tmp_path):
    script = """
import os, pickle, signal, sys, time
asked = []
signal.signal(signal.SIGTERM, lambda *_: asked.append(1))
start, weights = pickle.load(open("last", "rb")) if os.path.exists("last") else (0, [1.0] * 9)
for step in range(start + 1, 22):
    weights = [0.9 * each + step for each in weights]
    time.sleep(0.01)
    if (step - start) % 5 == 0 or asked:
        with open("draft", "wb") as file:
            pickle.dump((step, weights), file)
        os.replace("draft", "last")
    if asked:
        sys.exit(143)
"""
    result = audited(tmp_path, [sys.executable, "-c", script], *only("sigterm"), result=None)["sigterm"]
    assert result["outcome"] == "not-run"
    assert "shifts the later saves" in result["message"]


def test_an_output_folder_that_the_script_makes_needs_no_sync(tmp_path):
    result = audited(
        tmp_path,
        [
            sys.executable,
            "-c",
            'import os, runpy, sys; os.makedirs("out", exist_ok=True); runpy.run_path(sys.argv.pop(1))',
            JOBS / "numpy_job.py",
            "out",
        ],
        *only("synced"),
        result=None,
    )["synced"]
    assert result["outcome"] == "pass"
    assert "the output folder out, which the command makes" in result["notes"][0]


def test_a_glob_in_the_resume_args_is_explained(tmp_path):
    options = ["--resume-args", "--resume *.npz", *only("resumes")]
    assert "write {latest}" in audited(tmp_path, plain(), *options, result=None)["resumes"]["cause"]


def test_a_shell_that_drops_the_resume_args_is_explained(tmp_path):
    script, options = shlex.join(map(str, plain())), [*RESUME, *only("resumes")]
    assert '"$@"' in audited(tmp_path, ["sh", "-c", script], *options, result=None)["resumes"]["cause"]
    assert (
        other_than("pass", audited(tmp_path, ["sh", "-c", f'{script} "$@"', "sh"], *options, result=None))
        == {}
    )
