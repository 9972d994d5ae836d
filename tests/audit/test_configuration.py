"""The audit's options in pyproject.toml, and the audit as a pytest test."""

import json
import subprocess
import sys

import pytest

from auditing import JOBS
from trainconform import cli
from verdicts import needs_strace

TABLE = "[tool.trainconform.audit]\n"


@pytest.fixture
def plan_from(tmp_path, monkeypatch, capsys):
    """The plan and clauses that a file and a command line give, or the error."""

    def stop(plan, clauses, _):
        raise StopIteration(plan, [each.id for each in clauses])

    def parse(text, *arguments):
        (tmp_path / "pyproject.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        try:
            assert cli.main(["audit", *arguments]) == 2
        except StopIteration as stopped:
            return stopped.args
        return capsys.readouterr().err

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli.audit, "run_audit", stop)
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
    return parse


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_every_kind_of_option(plan_from, saved):
    text = f"""{TABLE}command = "true --name 'a b' {{out}}"
resume_args = ["--resume", "{{latest}}"]
result = "final.pt"
ignore = ["a", "-b"]
saves = 4
rtol = 1e-6
n = 3
thorough = true
keep = false
select = "audit.resumes"
"""
    plan, clauses = plan_from(saved(text))
    assert (plan.command, plan.resume_args) == (["true", "--name", "a b", "{out}"], ["--resume", "{latest}"])
    assert (plan.results, plan.ignore, plan.saves, plan.rtol) == (["final.pt"], ["a", "-b"], 4, 1e-6)
    assert (plan.workers, plan.thorough, plan.keep, clauses) == (3, True, False, ["audit.resumes"])


def test_the_command_line_wins(plan_from):
    text = f'{TABLE}command = "false"\nrtol = 0.1\nresult = ["a"]\nsaves = 4\nn = 2'
    plan, _ = plan_from(text, "--rtol=0", "--result", "b", "-n1", "--", "true", "{out}", "--saves", "9")
    assert (plan.rtol, plan.results, plan.saves, plan.workers) == (0, ["b"], 4, 1)
    assert plan.command == ["true", "{out}", "--saves", "9"]


def test_a_broken_file_that_does_not_mention_the_audit_is_left_alone(plan_from):
    assert plan_from("[project", "--", "true", "{out}")[0].command == ["true", "{out}"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"{TABLE}save = 4", "unknown option 'save'. Did you mean 'saves'?"),
        (f"{TABLE}saves = 4.5", "saves cannot be 4.5"),
        (f"{TABLE}saves = true", "saves must be a number"),
        (f"{TABLE}keep = 'yes'", "keep must be true or false"),
        (f"{TABLE}result = [1]", "result must be a string or a list of strings"),
        (f'{TABLE}command = "\'"', "cannot split command"),
        (f"{TABLE}saves =", "not valid TOML"),
        ("[tool.trainconform]\nsaves = 4", "use [tool.trainconform.audit]"),
        ("[tool]\ntrainconform = 1", "must be a table"),
        (TABLE.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_mistake_is_named(plan_from, text, words):
    error = plan_from(text, "--", "true", "{out}")
    assert "pyproject.toml" in error
    assert words in error


@pytest.mark.slow
@needs_strace
def test_an_audit_as_a_pytest_test(tmp_path):
    command = [sys.executable, str(JOBS / "plain_job.py"), "--fault", "forgets-momentum"]
    (tmp_path / "pyproject.toml").write_text(f"{TABLE}command = {json.dumps(command)}")
    (tmp_path / "test_training.py").write_text(
        "from trainconform import audit_suite\n"
        "test_audit = audit_suite(resume_args='--resume {latest}', select=['*.resumes', '*.exact-*'])\n"
        "test_typo = audit_suite('true', select='audit.resumes', savs=4)\n"
    )
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-rA"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "PASSED test_training.py::test_audit[audit.resumes]" in done.stdout
    assert "FAILED test_training.py::test_audit[audit.exact-resume]" in done.stdout
    assert "unrecognized arguments: --savs=4" in done.stdout
    assert "2 failed, 1 passed" in done.stdout
