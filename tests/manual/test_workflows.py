"""Runs the trainconform step of each workflow in the manual as GitHub would, on something faulty."""

import shutil
import subprocess

import pytest
import yaml
from markdown_it import MarkdownIt

from auditing import JOBS
from verdicts import TESTS, in_a_shell, needs_strace

PAGE = (TESTS.parent / "docs/ci.md").read_text()
WORKFLOWS = [
    yaml.safe_load(each.content) for each in MarkdownIt().parse(PAGE) if each.info == "yaml workflow"
]
# What the page tells the reader to replace, narrowed to the clause that fails.
OWN = {
    "grade": ("lightning", "faulty:DeletesOneAtATime --select {}", "snapshot.limit-lowered"),
    "audit": (
        "-- python train.py",
        "--select {} -- python train.py --resume-if-any --fault in-place",
        "audit.kill-during-save",
    ),
}


@pytest.mark.slow
@needs_strace
@pytest.mark.parametrize("workflow", WORKFLOWS, ids=lambda workflow: workflow["name"])
def test_a_violation_fails_the_job_and_leaves_its_reports(workflow, tmp_path):
    ((name, job),) = workflow["jobs"].items()
    *_, step, upload = job["steps"]
    example, own, clause = OWN[name]
    (checkout := tmp_path / "checkout").mkdir()
    shutil.copy(JOBS / "plain_job.py", checkout / "train.py")
    (summary := tmp_path / "step_summary").touch()
    environment = in_a_shell() | {"GITHUB_STEP_SUMMARY": str(summary)}
    script = step["run"].replace(example, own.format(clause))
    done = subprocess.run(
        ["bash", "-ec", script], cwd=checkout, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 1, done.stdout + done.stderr
    assert f"`{clause}`" in summary.read_text()
    assert clause in (checkout / upload["with"]["path"]).read_text()
    assert "!cancelled()" in upload["if"]
