import subprocess
import sys

import pytest

from auditing import EXAMPLES, JOBS, NO_LOG, audited, job, only
from trainconform.harness import network
from verdicts import needs_strace, other_than

pytestmark = needs_strace
IS_PRIVATE = "from trainconform.harness import network; assert network.is_private()"


@pytest.mark.torch
def test_the_docs_faulty_script(tmp_path):
    results = audited(tmp_path, [sys.executable, EXAMPLES / "before.py", "{out}"])
    assert other_than("violation", results) == NO_LOG | dict.fromkeys(
        ["repeatable", "resumes", "keeps-checkpoints"], "pass"
    )
    assert "PyTorch's global generator has another state" in results["exact-resume"]["cause"]
    assert "overwrites the file in place" in results["kill-during-save"]["cause"]


@pytest.mark.torch
def test_the_docs_fixed_script(tmp_path):
    assert other_than("pass", audited(tmp_path, [sys.executable, EXAMPLES / "after.py", "{out}"])) == NO_LOG


@pytest.mark.heavy_audit
def test_lightning_copies_its_draft_from_the_temporary_folder(tmp_path):
    results = audited(tmp_path, job("lightning"), *only("resumes", "kill-during-save", "write-error"))
    assert other_than("violation", results) == {"resumes": "pass"}
    assert "is moved in from another filesystem" in results["kill-during-save"]["cause"]


@pytest.mark.heavy_audit
def test_lightning_saves_no_random_state(tmp_path):
    result = audited(tmp_path, job("lightning", "--dropout"), *only("exact-resume"))["exact-resume"]
    assert "PyTorch's global generator has another state" in result["cause"]


@pytest.mark.heavy_audit
def test_the_trainer_is_stuck_on_an_unfinished_folder(tmp_path):
    results = audited(tmp_path, job("transformers"), *only("exact-resume", "kill-during-save"))
    assert other_than("pass", results) == {"kill-during-save": "violation"}


@pytest.mark.heavy_audit
def test_the_trainer_with_a_careful_choice_of_checkpoint(tmp_path):
    assert other_than("pass", audited(tmp_path, job("transformers", "--careful"), "--level", "core")) == {}


@pytest.mark.heavy_audit
@pytest.mark.parametrize(("flags", "outcome"), [([], "pass"), (["--no-commit"], "violation")])
def test_torchrun(tmp_path, flags, outcome):
    # Its store listens on every interface.
    if subprocess.run([sys.executable, "-c", IS_PRIVATE], preexec_fn=network.go_private).returncode:
        pytest.skip("needs a network namespace")
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    command = [*launcher, JOBS / "ranks_job.py", "{out}", *flags]
    results = audited(tmp_path, command, *only("kill-during-save"), preexec_fn=network.go_private)
    assert results["kill-during-save"]["outcome"] == outcome
