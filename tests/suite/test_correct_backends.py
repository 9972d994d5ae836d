import ast
import sys

import pytest

from trainconform.clauses import CLAUSES
from verdicts import (
    REQUIRE_ALL,
    TESTS,
    UNMEASURED,
    judge_all,
    needs_strace,
    other_than,
    run_report,
)


@pytest.mark.mpi
def test_the_reference_passes_every_clause(tmp_path):
    done, results = run_report("reference", tmp_path, "-n", 2)
    assert other_than("pass", results) == UNMEASURED, done.stdout
    assert list(results) == list(CLAUSES)
    assert done.returncode == 0, done.stdout


@pytest.mark.slow
def test_an_unrelated_backend_passes_every_core_and_strict_clause(tmp_path):
    done, results = run_report("plain:PlainBackend", tmp_path, *REQUIRE_ALL)
    paddles = {clause.id: "unsupported" for clause in CLAUSES.values() if clause.level == "paddle"}
    assert other_than("pass", results) == paddles | UNMEASURED, done.stdout
    assert done.returncode == 0


@pytest.mark.slow
@pytest.mark.s3
def test_an_unrelated_backend_passes_a_sample_of_the_clauses_on_a_store():
    """tests/frameworks/test_stores.py runs them all."""
    sample = ["store.resumes", "store.unreachable", "crash.never-zero-snapshots", "crash.second-writer"]
    for result in judge_all("plain.bucket:BucketBackend", *sample, store="s3"):
        assert (result.outcome, result.partial) == ("pass", ""), result.message


@pytest.mark.parametrize(
    ("backend", "clause"),
    [
        ("NestedLoops", "trainer.trigger-interval"),
        ("OwnLogger", "state.optimizer-mismatch-reported"),
        ("RefusesAnotherOrder", "state.moments-follow-parameters"),
        ("RoundsAtRandom", "precision.small-updates"),
        ("LoadReport", "state.mismatch-reported"),
        ("CacheFromImport", "snapshot.holds-its-step"),
        ("NeverRotatesOlderStarts", "crash.no-litter"),
        pytest.param("NamesALogByTheSecond", "crash.no-litter", marks=pytest.mark.slow),
        ("SlowToDropAFailedIterator", "loader.worker-error"),
        ("OneSlot", "crash.never-zero-snapshots"),
        ("LeavesSlowGarbage", "loader.no-short-epoch"),
        pytest.param("DelaysItsNotice", "resume.sigterm", marks=pytest.mark.slow),
        pytest.param("OneSlot", "crash.synced-before-delete", marks=needs_strace),
    ],
)
def test_other_habits_are_no_violation(backend, clause):
    (result,) = judge_all(f"unusual:{backend}", clause)
    assert result.outcome == "pass", result.message


@pytest.mark.slow
def test_the_time_that_the_suite_holds_threads_is_no_hang():
    (result,) = judge_all("unusual:WaitsForHelperThreads", "snapshot.async-isolated", patience=7)
    assert result.outcome == "pass", result.message


def imported_by(*folders):
    for path in (path for folder in folders for path in folder.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module


def test_the_audits_agent_needs_only_the_standard_library():
    imported = set(imported_by(TESTS.parent / "conformance/trainconform/audit/agent"))
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names == set()


def test_imports_point_one_way():
    root = TESTS.parent
    packages = (root / "conformance/trainconform").iterdir()
    suite = [path for path in packages if path.name not in ("adapters", "pytorch")]
    frameworks = ("trainref", "paddle", "torch", "trainconform.adapters.", "trainconform.pytorch")
    assert not [name for name in imported_by(*suite, TESTS / "plain") if name.startswith(frameworks)]
    assert not [name for name in imported_by(root / "reference") if name.startswith("trainconform")]
    assert "trainref" in imported_by(root / "conformance/trainconform/adapters")
