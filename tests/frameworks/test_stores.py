"""Whole runs on an object store. moto and SeaweedFS must both give the verdicts of on_stores.toml."""

import shutil

import pytest

from frameworks.expected import (
    ON_STORES,
    REPRODUCTIONS,
    deviations,
    lines_of,
    outcomes_on_a_store,
    passing_option,
    unexplained,
)
from verdicts import run_report

pytestmark = pytest.mark.store_runs


@pytest.mark.parametrize("store", ["s3", pytest.param("seaweedfs", marks=pytest.mark.seaweedfs)])
@pytest.mark.parametrize("backend", ON_STORES)
def test_a_whole_run_gives_the_expected_verdicts(backend, store, tmp_path):
    done, results = run_report(backend, tmp_path, "--store", store, "-n", 2, timeout=3600)
    expected = outcomes_on_a_store(backend)
    assert {clause: each["outcome"] for clause, each in results.items()} == expected, done.stdout
    assert unexplained(results) == {} or backend.startswith("plain.")
    assert done.returncode == ("violation" in expected.values()), done.stdout
    assert {clause: each["passes_with"] for clause, each in results.items() if each["passes_with"]} == {
        entry.clause: [passing_option(entry)] for entry in deviations(backend, "s3") if entry.cure
    }


@pytest.mark.parametrize(
    "script", sorted(REPRODUCTIONS.glob("*/s3/*.py")), ids=lambda path: f"{path.parts[-3]}-{path.stem}"
)
def test_what_is_new_on_a_store_shows_without_the_suite(script, tmp_path):
    assert lines_of(shutil.copy(script, tmp_path))[-1] == "reproduced"
