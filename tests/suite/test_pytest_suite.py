import os
import subprocess
import sys

import pytest

from trainconform import suite
from trainconform.errors import UsageError
from verdicts import TESTS


def run_pytest(folder, call, *arguments):
    (folder / "test_mine.py").write_text(f"from trainconform import suite\n\ntest_conformance = {call}\n")
    command = [sys.executable, "-m", "pytest", "-q", "-rsx", *arguments]
    environment = os.environ | {"PYTHONPATH": str(TESTS)}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True).stdout


@pytest.mark.parametrize("arguments", [[], pytest.param(["-n", "2"], marks=pytest.mark.slow)])
def test_two_lines_make_a_test_of_each_clause(tmp_path, arguments):
    shown = run_pytest(tmp_path, 'suite("faulty:Broadcasts")', "-k", "mismatch-rep or keeps-all", *arguments)
    assert "1 failed, 1 passed, 1 skipped" in shown
    assert "violation: state.mismatch-reported (core)" in shown
    assert "unsupported: the adapter does not cover model training" in shown


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "summary"), [("faulty:RoundsToHalf", "1 xfailed"), ("plain:PlainBackend", "1 failed")]
)
def test_a_known_deviation_is_a_strict_xfail(tmp_path, backend, summary):
    known = str(TESTS / "suite" / "samples" / "known-1.toml")
    assert summary in run_pytest(tmp_path, f'suite({backend!r}, select="state.round-trip", known={known!r})')


@pytest.mark.slow
def test_a_backend_that_cannot_load_fails_each_test(tmp_path):
    shown = run_pytest(tmp_path, 'suite("broken:FailsToStart", select="trainer.*", level="core")')
    assert "3 failed" in shown
    assert "ValueError: no licence" in shown


@pytest.mark.slow
@pytest.mark.parametrize(("require_all", "summary"), [(False, "1 passed, 1 warning"), (True, "1 failed")])
def test_an_incomplete_clause_is_a_warning_or_a_failure(tmp_path, require_all, summary):
    call = f'suite("suite.declaring:Incomplete", select="state.round-trip", require_all={require_all})'
    shown = run_pytest(tmp_path, call)
    assert summary in shown and "apt install tracer" in shown


def test_bad_arguments_are_refused_at_once():
    with pytest.raises(UsageError, match="in a string"):
        suite(object)
    with pytest.raises(UsageError, match="no clause matches"):
        suite("reference", select="nothing")
