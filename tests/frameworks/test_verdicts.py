"""Each shipped backend gets the verdicts that its known.toml and expected.toml state."""

import subprocess
import sys

import pytest

from frameworks.expected import (
    ADAPTERS,
    EXPECTED,
    ON_STORES,
    deviations,
    lacks,
    listed,
    outcomes,
    passing_option,
    unexplained,
)
from verdicts import ON_RANKS_SAVES, PADDLE_ON_RANKS, TESTS, UNMEASURED, judge_all, needs_strace, run_report


def on(backend, *values, strace=False):
    return pytest.param(backend, *values, marks=[getattr(pytest.mark, backend), *[needs_strace] * strace])


def has_private_network():
    probe = "from trainconform.harness.network import *; go_private(); raise SystemExit(not is_private())"
    return subprocess.run([sys.executable, "-c", probe]).returncode == 0


def unmeasured(backend):
    """The clauses that this machine cannot run on the backend."""
    supported = {clause for clause, outcome in outcomes(backend).items() if outcome != "unsupported"}
    if "parallel.write-error" in supported:
        supported |= set(ON_RANKS_SAVES)  # only a recording shows that a save has no shards
    has_no_ranks = backend == "paddle" and not has_private_network()
    return [*(supported & UNMEASURED.keys()), *(PADDLE_ON_RANKS if has_no_ranks else [])]


def test_each_backend_with_known_deviations_is_tested():
    assert EXPECTED.keys() == {path.parent.name for path in ADAPTERS.glob("*/known.toml")}


@pytest.mark.parametrize("backend", EXPECTED)
def test_a_backend_that_does_not_run_on_a_store_says_why(backend):
    assert any("stores" in table for table in lacks(backend)) == (backend not in ON_STORES)


@pytest.mark.parametrize("backend", EXPECTED)
def test_each_known_deviation_is_pinned_to_a_scenario_and_a_finding(backend):
    for entry in deviations(backend):
        assert entry.scenario and entry.finding and "*" not in entry.scenario + entry.finding, entry.clause
        assert outcomes(backend)[entry.clause] == "known" or entry.python != "*"


@pytest.mark.parametrize(
    "backend", [on(name, strace=each.get("needs-strace", False)) for name, each in EXPECTED.items()]
)
def test_a_whole_run_gives_the_expected_verdicts(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))  # no backend may need a download
    done, results = run_report(backend, tmp_path, "-n", 2, timeout=3600)
    assert done.returncode == 0, done.stdout

    not_run = dict.fromkeys(unmeasured(backend), "not-run")
    here = {entry.clause: "known" for entry in deviations(backend) if entry.is_for_this_python}
    assert {clause: each["outcome"] for clause, each in results.items()} == outcomes(backend) | here | not_run
    assert {clause: each["passes_with"] for clause, each in results.items() if each["passes_with"]} == {
        entry.clause: [passing_option(entry)] for entry in deviations(backend) if entry.cure
    }
    assert unexplained(results) == {}
    left_to_user = {
        clause for clause, each in results.items() if each["message"].startswith("the framework leaves")
    }
    assert left_to_user == set(listed(backend, "left-to-user"))
    for field, texts in EXPECTED[backend]["fields"].items():
        for clause in texts.keys() - not_run.keys():
            value = results[clause][field]
            text = " ".join(value) if isinstance(value, list) else value
            assert texts[clause] in text if texts[clause] else not text, (clause, text)


@pytest.mark.parametrize(
    ("backend", "variant", "clauses", "words", "script"),
    [
        on(
            "ignite",
            "trainconform.adapters.ignite:IncludeSelf",
            ("snapshot.old-file-removed", "crash.kill-during-save"),
            "FileNotFoundError",
            "include_self.py",
        ),
        on(
            "lightning",
            "trainconform.adapters.lightning:StatefulLoader",
            ("resume.step-count",),
            "it made no update",
            "stateful_loader.py",
        ),
        on(
            "ppe",
            "frameworks.altered_ppe:WritesInAThread",
            ("snapshot.async-isolated",),
            "weights in the snapshot of step 5",
            "thread_writer.py",
        ),
        on(
            "mmengine",
            "frameworks.altered_mmengine:LoadsWeightsOnly",
            ("resume.step-count",),
            "UnpicklingError",
            "weights_only.py",
        ),
    ],
)
def test_an_option_breaks_other_clauses_also_without_the_suite(backend, variant, clauses, words, script):
    for result in judge_all(variant, *clauses):
        assert result.outcome == "violation", result.message
        assert words in result.message
    path = TESTS.parent / "reproductions" / backend / "options" / script
    done = subprocess.run([sys.executable, path], capture_output=True, text=True, timeout=600)
    assert done.stdout.splitlines()[-1:] == ["reproduced"], done.stdout + done.stderr
